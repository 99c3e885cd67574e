"""What `doctor` can conclude. In a fix, NODE stands for the node's name."""

from nodepw_agent.findings import error, info, warning
from nodepw_agent.supervisor import advice

_DROP_SECRET = advice.drop_stale_secret("nodepw-agent cluster repair NODE --yes")

MISMATCH = error(
    "password-mismatch",
    "The node's password is not the one in its Secret. Either it lost its password, or another "
    "machine has taken its name.",
    _DROP_SECRET,
)
PROBABLE_MISMATCH = MISMATCH._replace(
    message="The server could not verify the node's password. The line ends before the reason, "
    "which is usually a lost password or a name that another machine has taken.",
    fix=f"Get the whole line (journalctl --no-pager). If it is a mismatch:\n{_DROP_SECRET}",
)
LOCAL_MISMATCH = error(
    "password-mismatch",
    "A request under a server's own name had a password other than that server's own.",
    "Rename the other machine that uses the server's name. If there is none, restart the server.",
)
CORRUPT_HASH = error(
    "corrupt-hash",
    "The node's Secret holds no hash that the server can read, so no password is accepted.",
    "1. On the node, run: nodepw-agent hash\n"
    "2. Give what it prints as HASH: nodepw-agent cluster repair NODE --hash HASH --yes",
)
REJECTED = error(
    "rejected-cause-unknown",
    'The server answered 403. The agent says "Node password rejected" for any 403: a stale Secret, '
    "a duplicate name, a dead admission webhook or the wrong kind of token.",
    'Delete nothing yet. Look in each server\'s log for "Sending HTTP 403 response" (or "HTTP/1.1 '
    '403") and "unable to verify password for node", for example with: journalctl -u rke2-server '
    "-u k3s | nodepw-agent doctor --log -\nOr ask the server from the node: nodepw-agent check",
)
_REFILL_PASSWORD = (
    "1. Stop the agent's unit.\n"
    "2. Restore the password, or make one if none was kept: nodepw-agent ensure\n"
    "3. Start the agent. If it is now refused, run nodepw-agent doctor again."
)
EMPTY_PASSWORD = error(
    "empty-password",
    "The node's password file is empty, as a power cut can leave it. The agent never refills it.",
    _REFILL_PASSWORD,
)
BAD_REQUEST = error(
    "empty-password",
    "The server answered 400: the password file is empty or, less often, the node was renamed "
    "and still has a certificate for its old name.",
    f"See which with: nodepw-agent status\nIf the password is empty:\n{_REFILL_PASSWORD}",
)
EMPTY_NAME = error(
    "empty-name",
    "The agent sent no node name.",
    "Give the machine a host name, or set node-name in the agent's configuration.",
)
DAMAGED_KEYS = error(
    "damaged-agent-files",
    "A key or certificate in the agent's data directory is empty or damaged.",
    "1. Stop the agent's unit.\n"
    "2. Move the damaged files out of the data directory's agent/. Leave /etc/rancher/node alone.\n"
    "3. Start the agent. It gets new ones, if its token is still valid.",
)
PASSWORD_FILE = error(
    "damaged-agent-files",
    "The node's password file could not be read, written or moved into place.",
    "Make /etc/rancher/node and the data directory writable, with free space. Then restart the "
    "agent's unit. Do not delete the password.",
)
WEBHOOK = error(
    "webhook-blocks-secret",
    "An admission webhook keeps Secrets from being created. Older servers then refuse each new "
    "node, and newer ones admit it unchecked. The password is not at fault.",
    advice.MEND_WEBHOOK,
)
CREATE_REFUSED = error(
    "secret-create-refused",
    "A permission, quota or policy keeps the node's Secret from being created.",
    advice.MEND_POLICY,
)
NODE_DELETED = warning(
    "node-deleted",
    "The Node was deleted from the cluster, or the agent's certificate is no longer accepted.",
    "If the machine is to stay, restart its agent's unit with a valid token. Otherwise stop it.",
)
SECRET_GONE = warning(
    "node-deleted",
    "The Node was deleted, and the server did not remove its Secret: it was gone, or that failed.",
    "If the machine is to stay, restart its agent's unit. To see whether the Secret remains: "
    "nodepw-agent cluster audit",
)
SECRET_SWEPT = info(
    "node-deleted",
    "The server removed a Secret that had no Node: the Node was deleted, or never registered.",
    advice.NOTHING_TO_DO,
)
SWEEP_FAILED = warning(
    "orphan-secret",
    "The server could not remove a Secret that has no Node.",
    "It is retried each minute. If it goes on, run: nodepw-agent cluster audit",
)
NAME_MISMATCH = error(
    "name-mismatch",
    "The node's certificate is for one name, and it now calls itself another.",
    "1. Put the certificate's name back: as the host name, or as node-name. Remove any "
    "hostname-override from kubelet-arg.\n"
    "2. Restart the agent's unit, or the kubelet.\n"
    "3. Hold the name from now on: nodepw-agent install",
)
BAD_TOKEN = error(
    "bad-token",
    "The server does not accept the node's join token. The node password is not at fault.",
    "Give the node the token in a server's server/agent-token, under the data directory. "
    "token-file wins over token, and a bootstrap token expires. Then restart the agent's unit.",
)
CA_MISMATCH = error(
    "ca-mismatch",
    "The token is for another cluster than the one that answers, or the cluster's CA has changed.",
    "Check the server's URL. If it is right, copy the whole token from a server again, then "
    "restart the agent's unit. Do not cut the CA hash off the token.",
)
TRANSIENT = warning(
    "apiserver-transient",
    "A request to the API server failed, which says nothing about the password.",
    advice.WAIT_FOR_API,
)
SERVER_BUSY = warning(
    "apiserver-transient", "The server was starting, or too busy to answer.", advice.WAIT_FOR_API
)
SERVER_STARTING = info(
    "apiserver-transient", "The server put off requests while it started.", advice.WAIT_FOR_API
)
CACHE_RACE = info(
    "secret-cache-race",
    "The server tried to create a Secret that its cache did not show yet. That is harmless.",
    advice.NOTHING_TO_DO,
)
VALIDATION_FAILED = warning(
    "validation-failed",
    "A password validation failed, and the line names no cause that doctor knows.",
    "Delete nothing yet. Read the whole line, and check the Secret: nodepw-agent cluster audit",
)
AGENT_WAITING = warning(
    "agent-waiting",
    "The agent cannot get its configuration, and the line names no cause that doctor knows.",
    "Read the rest of that line. To test the server's URL, CA and token: nodepw-agent check",
)

# Never reported. The first two show that earlier failures are over.
VALIDATED = info("", "A later validation succeeded.", "")
KUBELET_STARTED = info("", "The agent has started its kubelet since.", "")
ROUTINE = info("", "", "")
