"""What `doctor` can conclude: each cause, and what to do about it.

The causes that a server reports come from supervisor/server_errors.py, which `check` and `cluster
audit` use too. Each fix is a template, as in supervisor/advice.py. verdicts.py also fills in:
    {secret}       the name of the node's Secret
    {old}, {new}   the name that a renamed node had, and the name that it uses now
"""

from nodepw_agent.findings import Finding, error, info, warning
from nodepw_agent.supervisor import advice, server_errors

_EITHER_TOKEN = f"{advice.USE_AGENT_TOKEN}\nOnly a joining server needs server/token instead."

# The password

_AUDIT = (
    "See what the cluster knows of this name, and what to run: nodepw-agent cluster audit {node}"
)
_DELETE_SECRET = "kubectl -n kube-system delete secret {secret}"
_DROP_SECRET = "\n".join(
    [
        _AUDIT,
        "If the node is a server, leave it running, and replace its Secret as audit says. If not:",
        advice.drop_secret(
            f"nodepw-agent cluster repair {{node}} --yes\n   With kubectl alone: {_DELETE_SECRET}"
        ),
    ]
)

MISMATCH = server_errors.MISMATCH.cause._replace(fix=_DROP_SECRET)
SERVER_MISMATCH = server_errors.SERVER_MISMATCH.cause._replace(
    fix=f"{_AUDIT}\n{server_errors.SERVER_MISMATCH.fix}"
)
MISMATCH_OF_ITSELF = SERVER_MISMATCH._replace(
    message=f"{MISMATCH.message} It is the server that logged this: leave it running."
)
PROBABLE_MISMATCH = MISMATCH._replace(
    message="The server could not verify the node's password. The line ends before the reason, "
    "which is usually a lost password or a name that another machine has taken.",
    fix='Get the whole line, with journalctl --no-pager. If it says "hash does not match":\n'
    + _DROP_SECRET,
)
# In place of MISMATCH's own fix, where there are several nodes.
DROP_MANY_SECRETS = (
    "This is usual after an etcd restore, or after nodes were re-imaged.\n"
    "1. Make sure that no two machines use one of these names. Leave out any server: its Secret "
    "is to be replaced, as `nodepw-agent cluster audit` with its name says.\n"
    "2. Once the Nodes are not Ready, delete all their Secrets. A refused agent retries, and gets "
    "in by itself. To read the plan first, leave out --yes: {repair}"
)
REJECTED = error(
    "rejected-cause-unknown",
    'The server answered 403. The agent says "Node password rejected" for any 403: a stale Secret, '
    "a duplicate name, a dead admission webhook or the wrong kind of token.",
    f"{_AUDIT}\n"
    "Or ask the server from the node: {run[check]}\n"
    'Or find "unable to verify password for node" or "403 response" in the servers\' logs: '
    "journalctl -u rke2-server -u k3s | nodepw-agent doctor -\n"
    "With kubectl alone: if this worker was rebuilt, no other machine has its name, and `kubectl "
    f"get node {{node}}` does not show it Ready, delete its stale Secret: {_DELETE_SECRET}",
)
BAD_REQUEST = error(
    "empty-password",
    "The server answered 400: the password file is empty or, less often, the node was renamed "
    "and still has a certificate for its old name.",
    f"See which with: {{run[status]}}\nIf the password is empty:\n{advice.REFILL_PASSWORD}",
)
VALIDATION_FAILED = warning(
    "validation-failed",
    "The server could not validate the node's password, for a reason that doctor does not know.",
    f"Delete nothing yet, and read the whole line.\n{_AUDIT}",
)


def from_server_error(row: server_errors.ServerError) -> Finding:
    """The row's own finding, except where doctor has more to say."""
    longer = {
        server_errors.MISMATCH: MISMATCH,
        server_errors.SERVER_MISMATCH: SERVER_MISMATCH,
        # A server's log does not say whether the client is an agent or another server.
        server_errors.BAD_TOKEN: row.cause._replace(fix=_EITHER_TOKEN),
    }
    return longer.get(row) or row.cause


LOCAL_MISMATCH = from_server_error(server_errors.LOCAL_MISMATCH)
EMPTY_PASSWORD = from_server_error(server_errors.EMPTY_PASSWORD)
WEBHOOK = from_server_error(server_errors.WEBHOOK)
STARTING = from_server_error(server_errors.STARTING)
TRANSIENT = from_server_error(server_errors.TRANSIENT)
NODE_DELETED = from_server_error(server_errors.NODE_DELETED)

# The node's files

DAMAGED_KEYS = error(
    "damaged-agent-files",
    "A key or certificate in the agent's data directory is empty or damaged.",
    "1. Stop the agent's unit.\n"
    "2. Move the damaged files out of the data directory's agent/. Leave /etc/rancher/node alone.\n"
    "3. Start the agent. It gets new ones, if its token is still valid.",
)
UNWRITABLE_KEYS = error(
    "damaged-agent-files",
    "The agent cannot write or open a key or certificate in agent/ in its data directory.",
    "The line gives the path and the reason. If a directory is in the file's place, move it away. "
    "If the disk is full or read-only, mend that. The agent retries by itself.",
)
PASSWORD_FILE = error(
    "damaged-agent-files",
    "The node's password file could not be read, written or moved into place.",
    "Make /etc/rancher/node and the data directory writable, with free space. Then restart the "
    "agent's unit. Do not delete the password.",
)
PASSWORD_DIRECTORY = error(
    "damaged-agent-files",
    "The agent cannot make the directory for its password. Asking the server does not help.",
    "Make /etc/rancher writable, for example with a bind mount or a volume. Choose one that "
    "outlasts a reboot, or the node loses its password. The agent retries by itself.",
)

# Deleted Nodes

SECRET_GONE = warning(
    "node-deleted",
    "The Node was deleted, and the server did not remove its Secret: it was gone, or that failed.",
    "If the machine is to stay, restart its agent's unit. To see whether the Secret remains: "
    "nodepw-agent cluster audit {node}",
)
SECRET_SWEPT = info(
    "node-deleted",
    "The server removed a Secret that had no Node: the Node was deleted, or never registered.",
    "",
)
SWEEP_FAILED = warning(
    "orphan-secret",
    "The server could not remove a Secret that has no Node.",
    "The server retries each minute. If it goes on, run: nodepw-agent cluster audit {node}",
)

# A changed name

_RESTART_AND_HOLD = "2. Restart the agent's unit.\n3. Hold the name from now on: {run[install]}"
KUBELET_NAME = error(
    "name-mismatch",
    "The node's certificate is for one name, and its kubelet uses another.",
    "1. Go back to the certificate's name: set `node-name: {old}` in the agent's configuration, "
    "and remove any hostname-override from kubelet-arg. But if a cloud provider names this node, "
    f"set the provider's name instead: `node-name: {{new}}`.\n{_RESTART_AND_HOLD}",
)
CLOUD_NAME = error(
    "name-mismatch",
    "The kubelet uses the name that the cloud provider gives, and its certificate is for another.",
    "1. Set the provider's name in the agent's configuration: `node-name: {new}`. The kubelet "
    "keeps that name whatever you set, so holding the certificate's name would keep the node out.\n"
    "2. Restart the agent's unit. It gets a new certificate, if its token is still valid.",
)
RENAMED = error(
    "name-mismatch",
    "The machine at this Node's address has another name now. It was renamed, often by accident, "
    "or its address went to another node.",
    "If it was renamed, go back:\n"
    "1. On that machine, set `node-name: {old}` in the agent's configuration.\n"
    f"{_RESTART_AND_HOLD}\n"
    "Either way one of the two Nodes is left over. See whose each is, and what to do with it: "
    "nodepw-agent cluster audit {old} {new}",
)

# Two machines with one name

SECOND_KUBELET = warning(
    "duplicate-name",
    "Something else keeps renewing this node's lease. A second kubelet may be using its name, "
    "such as a clone, or a deleted node that still runs.",
    "1. Find the other machine. The address here changes between the two: "
    "kubectl get node {node} -o wide --watch\n"
    "2. Stop its agent, or give it a name of its own. Do not touch the Secret.",
)

# The token

UNAUTHORIZED = error(
    "bad-token",
    "The server answered 401. Either the join token is wrong, or the node signed in with a "
    "certificate whose Node was deleted and has no valid token to fall back on. The node password "
    "is not at fault.",
    "See whether the Node was deleted: kubectl get node {node}\n"
    f"Either way, it needs a valid token. {advice.USE_AGENT_TOKEN}",
)
UNUSABLE_TOKEN = error(
    "bad-token",
    "The join token is missing, or was cut or changed when it was copied.",
    _EITHER_TOKEN,
)
SERVER_TOKEN = error(
    "bad-token",
    "This server's token is not the cluster's server token. An agent token or a bootstrap token "
    "does not work for a server.",
    "Set `token` on this server to what server/token holds in the data directory of a working "
    "server, or of a backup. Then restart its unit. Do not delete the database: the token is the "
    "key to the certificates in it.",
)
JOINING_SERVER_REFUSED = SERVER_TOKEN._replace(
    fix=f"{SERVER_TOKEN.fix}\nIf the token is right, check that the server being joined uses "
    "embedded etcd (`cluster-init`): one that uses SQLite takes no other servers."
)
CA_MISMATCH = error(
    "ca-mismatch",
    "The token is for another cluster than the one that answers, or the cluster's CA has changed.",
    "Check `server` in the agent's configuration. If it is right, copy the token again, with its "
    f"CA hash. {_EITHER_TOKEN}",
)

# The way to the server

_SERVER_URL = "https://ADDRESS:9345 for RKE2 and https://ADDRESS:6443 for K3s"
UNREACHABLE = error(
    "server-unreachable",
    "The agent gets no answer from a server. Neither its password nor its token is at fault. "
    "127.0.0.1:6444 in the line is the agent's own load balancer, which passes requests on.",
    f"1. Check `server` in the agent's configuration: it is {_SERVER_URL}.\n"
    '2. On the node, this should print "pong": curl -k https://ADDRESS:PORT/ping\n'
    "3. If not, check that the server runs, and the DNS name, firewall, load balancer and proxy "
    "on the way to it.\n"
    "4. On the node, confirm it: {run[check]}",
)
NO_TUNNEL = warning(
    "server-unreachable",
    "The agent keeps failing to open its tunnel to a server. It connects to each server at the "
    "address that the server advertises, and not at the one in `server`.",
    "The line has that address. Check that the server there runs, and that this node can reach it. "
    "If the address is wrong, set `node-ip` or `advertise-address` on that server. On an etcd "
    "server set only `advertise-address`, as its `node-ip` must not change.",
)
WRONG_URL = error(
    "server-unreachable",
    "`server` is missing, or is not the address of a server's supervisor port.",
    f"Set `server` in the agent's configuration: it is {_SERVER_URL}. Then restart its unit.",
)
WRONG_CLOCK = error(
    "ca-mismatch",
    "By this node's clock, the server's certificate has expired or is not valid yet.",
    "Compare `date -u` on the node and on the server, and set the clock that is wrong. If both "
    "are right, restart the server's unit, which renews its certificates.",
)
UNTRUSTED_SERVER = error(
    "ca-mismatch",
    "A server answers, but its certificate does not fit the cluster's CA or the address used.",
    "If a load balancer or proxy is in between, have it pass TCP through and not end TLS. If the "
    'line says "is valid for", add the address in `server` to `tls-san` on each server, and '
    "restart them one at a time.",
)
SERVER_BUSY = warning(
    "apiserver-transient", "The server was starting, or too busy to answer.", advice.WAIT_FOR_API
)

# A server and etcd

_ETCD_HEALTHY = "Check that the other servers are Ready: kubectl get nodes -o wide"
_REJOIN = (
    "set `server` to another server, stop this one's unit, move server/db out of its data "
    "directory, and start the unit."
)
ETCD_NAME_TAKEN = error(
    "etcd-member",
    "etcd already has a member with this server's name or address. Usually the server was rebuilt "
    "under its old name, and its old member is still there. The node password is not at fault.",
    f"1. {_ETCD_HEALTHY}\n"
    "2. If another running machine has this name, give this one another `node-name`, and stop "
    "here.\n"
    "3. The old member may leave etcd only if its machine is gone for good, and most etcd servers "
    "are up. See whose Node has the name, and what to run: nodepw-agent cluster audit {node}\n"
    "4. Restart this server's unit. If there was no such Node, remove the old member with "
    "`etcdctl member remove` first.",
)
ETCD_NOT_MEMBER = error(
    "etcd-member",
    "This server's address or name is not the one that etcd has for it. In the line, "
    '"Found" is what etcd has, and "expect" is what the server is now.',
    "Go back first: give the machine its old address (`node-ip`) and name (`node-name`), and "
    "restart its unit. Do not delete its Node: that removes its etcd member.\n"
    "If the new address must stay, back up server/db in the data directory. Then, on the only "
    "server: stop the unit, run `rke2 server --cluster-reset` (or k3s), and start the unit. With "
    "other healthy servers, never reset: remove this member with `etcdctl member remove`, "
    + _REJOIN,
)
ETCD_REMOVED = error(
    "etcd-member",
    "This server was removed from etcd, as happens when its Node is deleted. It cannot rejoin "
    "with the database that it has.",
    f"1. {_ETCD_HEALTHY}\n2. Only if they are: {_REJOIN}",
)
ETCD_JOIN_FAILED = error(
    "etcd-member",
    "This server could not be added to etcd. The node password is not at fault.",
    f"1. {_ETCD_HEALTHY}\n"
    "   etcd takes one new member at a time, and none while an old one is down.\n"
    "2. Check that the servers reach each other on TCP ports 2379 and 2380.",
)
ETCD_JOIN_WAITS = ETCD_JOIN_FAILED._replace(
    severity="warning",
    message="This server keeps waiting to be added to etcd. The node password is not at fault.",
)

# No known cause

AGENT_WAITING = warning(
    "agent-waiting",
    "The agent cannot get its configuration, for a reason that doctor does not know.",
    "Read the rest of that line: despite its first words, the reason may be on this node. "
    "To test the server's URL, CA and token: {run[check]}",
)
_READ_THE_LINE = (
    "Read the log at and before the line in the evidence. doctor does not quote it, as it could "
    "hold a secret. On the node, the newest lines are in: "
    "journalctl -n 50 --no-pager -u 'rke2*' -u 'k3s*'"
)
FATAL_ERROR = error(
    "agent-error", "The agent stopped with an error that doctor does not know.", _READ_THE_LINE
)
REPEATED_ERROR = warning(
    "agent-error", "The agent keeps repeating an error that doctor does not know.", _READ_THE_LINE
)
UNEXPLAINED = (FATAL_ERROR, REPEATED_ERROR)
# A healthy agent logs a few of these. They count only while they keep coming.
RETRIED = (REPEATED_ERROR, NO_TUNNEL, ETCD_JOIN_WAITS, SECOND_KUBELET)

# Not failures, so they have no code and are never reported. recovery.py says what each one ends.

VALIDATED = info("", "That is over: a later validation succeeded.", "")
HEALED = info("", "That is over: the node has healed itself since.", "")
KUBELET_STARTED = info("", "That is over: the agent has started its kubelet since.", "")
RUNNING = info("", "That is over: the agent has come up since.", "")
CONNECTED = info("", "That is over: the agent has connected to a server since.", "")
ROUTINE = info("", "", "")
