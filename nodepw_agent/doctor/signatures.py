"""The table of what `doctor` knows in a log. The first signature that fits a message decides.

The causes that a server reports, with their wordings, come from causes.py, which also explains the
notation. Those here are the ones that only a log shows. To add one, write its `Cause`, and give
it a row in SIGNATURES. Keep a wording as short as tells it apart: pasted lines are often cut.
"""

from typing import Literal, NamedTuple

from nodepw_agent import causes
from nodepw_agent.causes import (
    CREATING,
    DEFERRED,
    VERIFYING,
    Cause,
    KnownNode,
    after,
    lines,
    name_setting,
    numbered,
)
from nodepw_agent.findings import Fix, kubectl_command, on_cluster, on_node

# The password


def _audit(node: KnownNode) -> Fix:
    return "See what the cluster knows of this name, and what to run: ", on_cluster(
        "audit", node.name
    )


PROBABLE_MISMATCH = Cause(
    "password-mismatch",
    "error",
    "The server could not verify the node's password. The line ends before the reason, "
    "which is usually a lost password or a name that another machine has taken.",
    lambda node: lines(
        'Get the whole line, with journalctl --no-pager. If it says "hash does not match":',
        causes.remedy(causes.MISMATCH, node),
    ),
)
REJECTED = Cause(
    "rejected-cause-unknown",
    "error",
    'The server answered 403. The agent says "Node password rejected" for any 403: a stale Secret, '
    "a duplicate name, a dead admission webhook or the wrong kind of token.",
    lambda node: lines(
        _audit(node),
        ("Or ask the server from the node: ", on_node("check")),
        'Or find "unable to verify password for node" or "403 response" in the servers\' logs: '
        "journalctl -u rke2-server -u k3s | nodepw-agent doctor -",
        (
            "With kubectl alone: if this worker was rebuilt, no other machine has its name, and `",
            kubectl_command("get", "node", node.name),
            "` does not show it Ready, delete its stale Secret: ",
            causes.delete_secret_unchecked(node),
        ),
    ),
)
_BAD_REQUEST = Cause(
    "empty-password",
    "error",
    "The server answered 400: the password file is empty or, less often, the node was renamed "
    "and still has a certificate for its old name.",
    lambda node: lines(
        ("See which with: ", on_node("status")),
        "If the password is empty:",
        causes.remedy(causes.EMPTY_PASSWORD, node),
    ),
)
_VALIDATION_FAILED = Cause(
    "validation-failed",
    "warning",
    "The server could not validate the node's password, for a reason that doctor does not know.",
    lambda node: lines("Delete nothing yet, and read the whole line.", _audit(node)),
)

# The node's files

DAMAGED_KEYS = Cause(
    "damaged-agent-files",
    "error",
    "A key or certificate in the agent's data directory is empty or damaged.",
    numbered(
        "Stop the agent's unit.",
        "Move the damaged files out of the data directory's agent/. Leave /etc/rancher/node alone.",
        "Start the agent. It gets new ones, if its token is still valid.",
    ),
)
_UNWRITABLE_KEYS = Cause(
    "damaged-agent-files",
    "error",
    "The agent cannot write or open a key or certificate in agent/ in its data directory.",
    "The line gives the path and the reason. If a directory is in the file's place, move it away. "
    "If the disk is full or read-only, mend that. The agent retries by itself.",
)
_PASSWORD_FILE = Cause(
    "damaged-agent-files",
    "error",
    "The node's password file could not be read, written or moved into place.",
    "Make /etc/rancher/node and the data directory writable, with free space. Then restart the "
    "agent's unit. Do not delete the password.",
)
_PASSWORD_DIRECTORY = Cause(
    "damaged-agent-files",
    "error",
    "The agent cannot make the directory for its password. Asking the server does not help.",
    "Make /etc/rancher writable, for example with a bind mount or a volume. Choose one that "
    "outlasts a reboot, or the node loses its password. The agent retries by itself.",
)

# Deleted Nodes

_SECRET_GONE = Cause(
    "node-deleted",
    "warning",
    "The Node was deleted, and the server did not remove its Secret: it was gone, or that failed.",
    lambda node: lines(causes.remedy(causes.NODE_DELETED, node), _audit(node)),
)
_SECRET_SWEPT = Cause(
    "node-deleted",
    "info",
    "The server removed a Secret that had no Node: the Node was deleted, or never registered.",
)
_SWEEP_FAILED = Cause(
    "orphan-secret",
    "warning",
    "The server could not remove a Secret that has no Node.",
    lambda node: lines("The server retries each minute.", _audit(node)),
)

# Names. For a renamed node, `name` is the one that it had, and `new_name` the one in use.

KUBELET_NAME = Cause(
    "name-mismatch",
    "error",
    "The node's certificate is for one name, and its kubelet uses another.",
    lambda node: lines(
        numbered(*causes.take_name_back(node)),
        f"But if a cloud provider names this node, set {name_setting(node.new_name)} instead.",
    ),
)
CLOUD_NAME = Cause(
    "name-mismatch",
    "error",
    "The kubelet uses the name that the cloud provider gives, and its certificate is for another.",
    lambda node: numbered(
        f"Set {name_setting(node.new_name)}. The kubelet keeps the provider's name whatever you "
        "set, so holding the certificate's name would keep the node out.",
        "Restart the agent's unit. It gets a new certificate, if its token is still valid.",
    ),
)
RENAMED = Cause(
    "name-mismatch",
    "error",
    "The machine at this Node's address has another name now. It was renamed, often by accident, "
    "or its address went to another node.",
    lambda node: lines(
        "If it was renamed, go back:",
        numbered(*causes.take_name_back(node)),
        (
            "Either way one of the two Nodes is left over. See whose each is, and what to do: ",
            on_cluster("audit", node.name, node.new_name),
        ),
    ),
)
SECOND_KUBELET = Cause(
    "duplicate-name",
    "warning",
    "Something else keeps renewing this node's lease. A second kubelet may be using its name, "
    "such as a clone, or a deleted node that still runs.",
    lambda node: numbered(
        (
            "Find the other machine. The address here changes between the two: ",
            kubectl_command("get", "node", node.name, "-o", "wide", "--watch"),
        ),
        "Stop its agent, or give it a name of its own. Do not touch the Secret.",
    ),
)

# The token

_UNAUTHORIZED = Cause(
    "bad-token",
    "error",
    "The server answered 401. Either the join token is wrong, or the node signed in with a "
    "certificate whose Node was deleted and has no valid token to fall back on. The node password "
    "is not at fault.",
    lambda node: lines(
        f"Either way, it needs a valid token. {causes.USE_AGENT_TOKEN}",
        ("If `", kubectl_command("get", "node", node.name), "` shows that the Node was deleted:"),
        causes.remedy(causes.NODE_DELETED, node),
    ),
)
_UNUSABLE_TOKEN = Cause(
    "bad-token",
    "error",
    "The join token is missing, or was cut or changed when it was copied.",
    causes.BAD_TOKEN.steps,
)
_SERVER_TOKEN = Cause(
    "bad-token",
    "error",
    "This server's token is not the cluster's server token. An agent token or a bootstrap token "
    "does not work for a server.",
    "Set `token` on this server to what server/token holds in the data directory of a working "
    "server, or of a backup. Then restart its unit. Do not delete the database: the token is the "
    "key to the certificates in it.",
)
_JOINING_SERVER_REFUSED = _SERVER_TOKEN._replace(
    steps=lambda node: lines(
        causes.remedy(_SERVER_TOKEN, node),
        "If the token is right, check that the server being joined uses embedded etcd "
        "(`cluster-init`): one that uses SQLite takes no other servers.",
    )
)
_CA_MISMATCH = Cause(
    "ca-mismatch",
    "error",
    "The token is for another cluster than the one that answers, or the cluster's CA has changed.",
    lambda node: (
        "Check `server` in the agent's configuration. If it is right, copy the token again, with "
        "its CA hash. ",
        causes.remedy(causes.BAD_TOKEN, node),
    ),
)

# The way to the server

_SERVER_URL = "https://ADDRESS:9345 for RKE2 and https://ADDRESS:6443 for K3s"
UNREACHABLE = Cause(
    "server-unreachable",
    "error",
    "The agent gets no answer from a server. Neither its password nor its token is at fault. "
    "127.0.0.1:6444 in the line is the agent's own load balancer, which passes requests on.",
    numbered(
        f"Check `server` in the agent's configuration: it is {_SERVER_URL}.",
        'On the node, this should print "pong": curl -k https://ADDRESS:PORT/ping',
        "If not, check that the server runs, and the DNS name, firewall, load balancer and proxy "
        "on the way to it.",
        ("On the node, confirm it: ", on_node("check")),
    ),
)
NO_TUNNEL = Cause(
    "server-unreachable",
    "warning",
    "The agent keeps failing to open its tunnel to a server. It connects to each server at the "
    "address that the server advertises, and not at the one in `server`.",
    "The line has that address. Check that the server there runs, and that this node can reach it. "
    "If the address is wrong, set `node-ip` or `advertise-address` on that server. On an etcd "
    "server set only `advertise-address`, as its `node-ip` must not change.",
)
_WRONG_URL = Cause(
    "server-unreachable",
    "error",
    "`server` is missing, or is not the address of a server's supervisor port.",
    f"Set `server` in the agent's configuration: it is {_SERVER_URL}. Then restart its unit.",
)
_WRONG_CLOCK = Cause(
    "ca-mismatch",
    "error",
    "By this node's clock, the server's certificate has expired or is not valid yet.",
    "Compare `date -u` on the node and on the server, and set the clock that is wrong. If both "
    "are right, restart the server's unit, which renews its certificates.",
)
_UNTRUSTED_SERVER = Cause(
    "ca-mismatch",
    "error",
    "A server answers, but its certificate does not fit the cluster's CA or the address used.",
    "If a load balancer or proxy is in between, have it pass TCP through and not end TLS. If the "
    'line says "is valid for", add the address in `server` to `tls-san` on each server, and '
    "restart them one at a time.",
)
_SERVER_BUSY = Cause(
    "apiserver-transient",
    "warning",
    "The server was starting, or too busy to answer.",
    causes.WAIT_FOR_API,
)

# A server and etcd

_ETCD_HEALTHY = ("Check that the other servers are Ready: ", kubectl_command("get", "nodes"))
_REJOIN = (
    "set `server` to another server, stop this one's unit, move server/db out of its data "
    "directory, and start the unit."
)
_ETCD_NOT_MEMBER = Cause(
    "etcd-member",
    "error",
    "This server's address or name is not the one that etcd has for it. In the line, "
    '"Found" is what etcd has, and "expect" is what the server is now.',
    "Go back first: give the machine its old address (`node-ip`) and name (`node-name`), and "
    "restart its unit. Do not delete its Node: that removes its etcd member.\n"
    "If the new address must stay, back up server/db in the data directory. Then, on the only "
    "server: stop the unit, run `rke2 server --cluster-reset` (or k3s), and start the unit. With "
    "other healthy servers, never reset: remove this member with `etcdctl member remove`, "
    + _REJOIN,
)
_ETCD_REMOVED = Cause(
    "etcd-member",
    "error",
    "This server was removed from etcd, as happens when its Node is deleted. It cannot rejoin "
    "with the database that it has.",
    numbered(_ETCD_HEALTHY, f"Only if they are: {_REJOIN}"),
)
_ETCD_JOIN_FAILED = Cause(
    "etcd-member",
    "error",
    "This server could not be added to etcd. The node password is not at fault.",
    numbered(
        ("etcd takes one new member at a time, and none while an old one is down. ", _ETCD_HEALTHY),
        "Check that the servers reach each other on TCP ports 2379 and 2380.",
    ),
)
_ETCD_JOIN_WAITS = _ETCD_JOIN_FAILED._replace(
    severity="warning",
    meaning="This server keeps waiting to be added to etcd. The node password is not at fault.",
)

# No known cause

_AGENT_WAITING = Cause(
    "agent-waiting",
    "warning",
    "The agent cannot get its configuration, for a reason that doctor does not know.",
    (
        "Read the rest of that line: despite its first words, the reason may be on this node. "
        "To test the server's URL, CA and token: ",
        on_node("check"),
    ),
)
FATAL_ERROR = Cause(
    "agent-error",
    "error",
    "The agent stopped with an error that doctor does not know.",
    "Read the log at and before the line in the evidence. doctor does not quote it, as it could "
    "hold a secret. On the node, the newest lines are in: "
    "journalctl -n 50 --no-pager -u 'rke2*' -u 'k3s*'",
)
REPEATED_ERROR = FATAL_ERROR._replace(
    severity="warning", meaning="The agent keeps repeating an error that doctor does not know."
)
UNEXPLAINED = (FATAL_ERROR, REPEATED_ERROR)
# A healthy agent logs a few of these. They count only while they keep coming.
RETRIED = (REPEATED_ERROR, NO_TUNNEL, _ETCD_JOIN_WAITS, SECOND_KUBELET)

# Not failures, so they have no code and are never reported. conclude.py says what each one ends.

ACCEPTED = Cause("", "info", "That is over: a server has accepted the node since.")
VALIDATED = Cause("", "info", "That is over: a later validation succeeded.")
HEALED = Cause("", "info", "That is over: the node has healed itself since.")
KUBELET_STARTED = Cause("", "info", "That is over: the agent has started its kubelet since.")
RUNNING = Cause("", "info", "That is over: the agent has come up since.")
CONNECTED = Cause("", "info", "That is over: the agent has connected to a server since.")
ROUTINE = Cause("", "info", "")


class Signature(NamedTuple):
    cause: Cause
    # Who logs it: the node itself, or a server about some other machine.
    speaker: Literal["node", "server"]
    wording: str


def _node(cause: Cause, *wordings: str) -> list[Signature]:
    return [Signature(cause, "node", wording) for wording in wordings]


def _server(cause: Cause, *wordings: str) -> list[Signature]:
    return [Signature(cause, "server", wording) for wording in wordings]


def _servers_error(cause: Cause) -> list[Signature]:
    wordings = (*after(cause.openings, *after(("...",), *cause.reasons)), *cause.wordings)
    # A server that cannot read its password file is speaking of itself.
    return (_node if cause is causes.SERVER_PASSWORD_FILE else _server)(cause, *wordings)


_WAITING = (
    "Waiting to retrieve agent configuration; server is not ready:",
    "Failed to retrieve agent config:",
    "Failed to configure agent:",
)
_CONNECTING = (*_WAITING, "Failed to validate connection to cluster")
# How the agent's last line starts. Newer releases use the second form for most errors.
_DYING = ("level=fatal", "level=error ... Shutdown request received:")
# For short wordings that mean nothing outside the agent's own errors.
_FAILING = (*_CONNECTING, "level=fatal", "level=error")
_CHECKING_CA = ("CA cert validation failed:", "failed to get CA certs:")
_NO_ANSWER = (
    *("... connection refused", "... connection reset", "... no route to host"),
    *("... network is unreachable", "... no such host", "... i/o timeout"),
    *("... handshake timeout", "... deadline exceeded", "... Client.Timeout", '...": EOF'),
)
_OWN_ONLY = "can only access ... with the same name"
_OTHER_NAME = "x509: certificate is valid for {name}, localhost, not {node}"
_LEASE_CONFLICT = "to update lease ... Operation cannot be fulfilled on leases.coordination.k8s.io"

_WITH_A_REASON = (
    *_server(ACCEPTED, "certificate CN=system:node:{node},O=system:nodes signed by"),
    *_node(VALIDATED, f"{DEFERRED} complete", "NodePasswordValidationComplete"),
    *_node(HEALED, "[healed]"),
    *_node(KUBELET_STARTED, "Running kubelet --"),
    *_node(RUNNING, *after(("k3s", "rke2"), "is up and running", "agent is up and running")),
    *_node(CONNECTED, "Remotedialer connected to proxy", "Running kube-proxy --"),
    *_server(
        ROUTINE,
        "Failed calling webhook, failing open",
        "Adding node OwnerReference to node-password secret",
        "Migrating node-password secret",
        *after((_LEASE_CONFLICT,), '"apiserver-', '"kube-apiserver-'),  # Not a node's lease.
    ),
    # From a server
    *_server(
        _SECRET_GONE,
        'Unable to remove node password: secrets "{node}.node-password',
        "Unable to remove node password",
    ),
    *_server(_SECRET_SWEPT, "Deleted orphaned node-password secret {node}.node-password"),
    *_server(_SWEEP_FAILED, "delete orphaned node-password secret {node}.node-password"),
    *(signature for cause in causes.SERVER_ERRORS for signature in _servers_error(cause)),
    # etcd
    *_node(
        causes.ETCD_NAME_TAKEN,
        "duplicate node name found",
        *after(("join failed:", *after(_DYING, "...")), "etcdserver: Peer URLs already exists"),
    ),
    *_node(
        _ETCD_NOT_MEMBER, *after(("this server is", "this server is a"), "not a member of the etcd")
    ),
    *_node(
        _ETCD_REMOVED,
        "the member has been permanently removed from the cluster",
        "This node has been removed from the cluster",
        *after(_DYING, "... tombstone file has been detected"),
    ),
    # The token
    *_node(
        _SERVER_TOKEN,
        "encrypted with different token",
        *after(("failed to normalize",), "token", "server token"),
        *after(_DYING, "... _TOKEN is required to join a cluster"),
    ),
    *_node(
        _JOINING_SERVER_REFUSED,
        *after(("/server-bootstrap:",), "401", "403"),
        *after(
            _DYING,
            "... preparing server: ... not authorized",
            "... preparing server: ... data: forbidden",
            "... bootstrap cluster data: ... not authorized",
        ),
    ),
    *_node(
        _UNUSABLE_TOKEN,
        *after(
            _FAILING,
            "... --token is required",
            "... token must not be empty",
            "... invalid token CA hash length",
        ),
        *after((*_CONNECTING, *_DYING), "... invalid token format"),
    ),
    *_node(_CA_MISMATCH, "token CA hash does not"),
    # The way to the server
    *_node(
        _WRONG_URL,
        # RKE2's API server, on port 6443, wants credentials even for this.
        *after(("failed to get CA certs ... /cacerts:",), "401", "403", "404"),
        "failed to get CA certs: ... HTTP response to HTTPS client",
        *after(
            _FAILING,
            "... --server is required",
            "... only https:// URLs are supported",
            "... Invalid server url",
        ),
    ),
    *_node(
        _WRONG_CLOCK, *after((*_CHECKING_CA, *_CONNECTING), "... x509: certificate has expired")
    ),
    *_node(_UNTRUSTED_SERVER, *after(_CHECKING_CA, "... x509:")),
    *_node(_SERVER_BUSY, "failed to get CA certs ... /cacerts: 503"),
    *_node(UNREACHABLE, "failed to get CA certs", *after(_CHECKING_CA[:1], *_NO_ANSWER)),
    *_node(NO_TUNNEL, "level=error ... Remotedialer proxy error ... dial tcp"),
    # From an agent
    *_node(
        REJECTED,
        "Node password rejected",
        "Node password rej",
        "{ellipsis} ... node-id flag",  # `systemctl status` cuts the middle out of the line.
    ),
    # Its retry without the certificate reuses a request whose body has been sent already.
    *_node(causes.DELETED_WITH_BOOTSTRAP_TOKEN, 'kubelet.crt": http: ContentLength='),
    *_node(causes.NODE_DELETED, "Node authorization rejected"),
    *_node(_PASSWORD_FILE, "Unable to write password file", "remove old password file"),
    *_node(_PASSWORD_FILE, *after(_WAITING, "... /etc/rancher/node/password:")),
    *_node(_PASSWORD_DIRECTORY, *after((*_WAITING, *_DYING), "... mkdir /etc/rancher")),
    *_node(SECOND_KUBELET, f'{_LEASE_CONFLICT} "{{node}}": the object has been modified'),
    *_node(DAMAGED_KEYS, "error loading key from ... agent/"),
    *_node(
        _UNWRITABLE_KEYS,
        *after(after(_WAITING, "... failed to write"), "cert", "key", "node"),
        *after(after(_WAITING, "... open ... agent/..."), ".key:", ".crt:"),
    ),
    *_node(_BAD_REQUEST, "kubelet.crt: 400"),
    *_node(_SERVER_BUSY, "kubelet.crt: 503", "kubelet.crt: 429"),
    *_node(
        _UNAUTHORIZED,
        "kubelet.crt: 401",
        "level=error ... /config: 401",
        *after(_WAITING, "... 401 Unauthorized", "... not authorized"),
    ),
    *_node(causes.BAD_TOKEN, *after(_WAITING, "... /config: 403", "... from server: forbidden")),
    # The request's own address comes first, so that a local timeout is not taken for this.
    *_node(UNREACHABLE, *after(after(_CONNECTING, '... "https://'), *_NO_ANSWER)),
    # {node} is the name in the certificate or of the old Node, and {name} is the one in use now.
    *_node(
        KUBELET_NAME,
        'node "{node}" is not allowed to modify node "{name}"',
        'node "{node}" is not allowed to modify node',
        'node "{node}" cannot modify node "{name}"',
        '"{name}" is forbidden: node "{node}" cannot modify node',
        '"{name}" is forbidden: node {node} cannot modify node',
        "node {node} cannot modify node {name}",
        "node '{node}' cannot read '{name}'",
        f'"{{name}}" is forbidden: User "system:node:{{node}}" ... {_OWN_ONLY}',
        f'User "system:node:{{node}}" ... {_OWN_ONLY}',
        _OWN_ONLY,
        'is forbidden: node "{node}" can only create pods with',
    ),
    # Only a kubelet's certificate names a node. A pod's may also be for a host name and localhost.
    *_server(RENAMED, *after(("dialing backend: ...", ":10250 ...", "{start}"), _OTHER_NAME)),
)

# These fit whatever follows a known opening, so the rest of a wrapped line may yet change them.
WITHOUT_A_REASON = (
    *_server(PROBABLE_MISMATCH, *after(VERIFYING, "hash")),
    *_server(_VALIDATION_FAILED, *after(VERIFYING, "{more}")),
    *_server(PROBABLE_MISMATCH, *VERIFYING, "unable to verify password", "unable to verify hash"),
    *_server(_VALIDATION_FAILED, *after(CREATING, "secrets", "Internal error")),
    *_server(causes.TRANSIENT, *after(CREATING, "{more}")),
    *_node(_VALIDATION_FAILED, "NodePasswordValidationFailed ... Deferred"),
    *_node(DAMAGED_KEYS, "kubelet.crt: failed to create certificate"),
    *_node(_SERVER_BUSY, *after(_WAITING, "... 503 Service")),
    *_node(_AGENT_WAITING, *after(_WAITING, "{more}")),
    *_node(
        _ETCD_JOIN_FAILED,
        *after(("ETCD join failed:", "etcd cluster join failed:"), "{more}"),
        *after(_DYING, "... joining etcd cluster:{more}"),
        *after((*_DYING, '"level":"fatal"'), "... member count is unequal"),
    ),
    *_node(
        _ETCD_JOIN_WAITS,
        "Waiting for other members to finish joining etcd cluster",
        "Waiting to retrieve etcd cluster member list",
    ),
    # The agent logs these below the error level, and a healthy start has a few of each.
    *_node(
        REPEATED_ERROR,
        "Waiting to retrieve kube-proxy configuration",
        "Waiting for containerd startup",
        "Failed to test data store connection",
        "Failed to test etcd connection",
        "Unable to register node",
        *after(("k3s", "rke2"), "... .service: Scheduled restart job"),
    ),
)

SIGNATURES = (*_WITH_A_REASON, *WITHOUT_A_REASON)
