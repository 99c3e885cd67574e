"""The log messages that `doctor` knows. The first signature that fits a message decides.

Case, blanks and line breaks do not count. In a signature's text:
    ...       stands for a stretch of anything
    |         the line may be cut short anywhere after this
    {more}    something follows, which is not shown
    {end}     nothing follows
    {node}    the node that the message is about; matching.py has the other fields

To add a message, add its text here, and see that it contains one of the ANCHORS.
"""

from typing import Literal, NamedTuple

from nodepw_agent.diagnose import causes
from nodepw_agent.findings import Finding
from nodepw_agent.supervisor import server_errors
from nodepw_agent.supervisor.server_errors import CREATING, DEFERRED, VERIFYING

# Who logs it: the node itself, or a server about some other machine.
Speaker = Literal["node", "server"]


class Signature(NamedTuple):
    cause: Finding
    speaker: Speaker
    text: str


def _node(cause: Finding, *texts: str) -> list[Signature]:
    return [Signature(cause, "node", text) for text in texts]


def _server(cause: Finding, *texts: str) -> list[Signature]:
    return [Signature(cause, "server", text) for text in texts]


def _after(openings: tuple[str, ...], *endings: str) -> list[str]:
    return [f"{opening} {ending}" for opening in openings for ending in endings]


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
_NO_ANSWER = (
    "... connection refused",
    "... connection reset",
    "... no route to host",
    "... network is unreachable",
    "... no such host",
    "... i/o timeout",
    "... handshake timeout",
    "... deadline exceeded",
    "... Client.Timeout",
    '...": EOF',
)
_OWN_ONLY = "can only access ... with the same| name as the requesting node"
_OTHER_NAME = "x509: certificate is valid for {bare_name}, localhost, not {bare_node}"
_LEASE_CONFLICT = "to update lease ... Operation cannot be fulfilled on leases.coordination.k8s.io"

_NO_FAILURE = (
    *_node(causes.VALIDATED, f"{DEFERRED} c|omplete", "NodePasswordValidationCom|plete"),
    *_node(causes.HEALED, "[healed]"),
    *_node(causes.KUBELET_STARTED, "Running kubelet --"),
    *_node(
        causes.RUNNING, *_after(("k3s", "rke2"), "is up and running", "agent is up and running")
    ),
    *_node(causes.CONNECTED, "Remotedialer connected to proxy", "Running kube-proxy --"),
    *_server(
        causes.ROUTINE,
        "Failed calling webhook, failing open{more}",
        "Adding node OwnerReference to node-password secret",
        "Migrating node-password secret",
        *_after((_LEASE_CONFLICT,), '"apiserver-', '"kube-apiserver-'),  # Not a node's lease.
    ),
)

_FROM_A_SERVER = (
    *_server(
        causes.SECRET_GONE,
        'Unable to remove node password: secrets "{node}.node-p|assword',
        "Unable to remove node password|:",
    ),
    *_server(causes.SECRET_SWEPT, "Deleted orphaned node-password| secret {node}.node-password"),
    *_server(causes.SWEEP_FAILED, "delete orphaned node-password| secret {node}.node-password"),
    *(
        # A server that cannot read its password file is speaking of itself.
        (_node if row is server_errors.PASSWORD_FILE else _server)(
            causes.from_server_error(row), text
        )[0]
        for row in server_errors.ERRORS
        for text in row.log_texts
    ),
)

_ETCD = (
    *_node(
        causes.ETCD_NAME_TAKEN,
        "duplicate node name f|ound, please use a unique name for this node",
        "join failed: etcdserver: Peer URLs a|lready exists",
        *_after(_DYING, "... etcdserver: Peer URLs a|lready exists"),
    ),
    *_node(
        causes.ETCD_NOT_MEMBER,
        "this server is not a member of the e|tcd cluster",
        "this server is a not a member of the e|tcd cluster",
    ),
    *_node(
        causes.ETCD_REMOVED,
        "the member has been permanently removed from the cluster",
        "This node has been removed from the cluster",
        *_after(_DYING, "... tombstone file has been detected"),
    ),
)

_TOKEN = (
    *_node(
        causes.SERVER_TOKEN,
        "bootstrap data already found and encrypted with d|ifferent token",
        "encrypted with different token",
        "failed to normalize token",
        "failed to normalize server token",
        *_after(_DYING, "... _TOKEN is required to join a cluster"),
    ),
    *_node(
        causes.JOINING_SERVER_REFUSED,
        *_after(("/server-bootstrap:",), "401| Unauthorized", "403| Forbidden"),
        *_after(
            _DYING,
            "... preparing server: ... not authorized",
            "... preparing server: ... data: forbidden",
            "... bootstrap cluster data: ... not authorized",
        ),
    ),
    *_node(
        causes.UNUSABLE_TOKEN,
        *_after(
            _FAILING,
            "... --token is required",
            "... token must not be empty",
            "... invalid token CA hash length",
        ),
        *_after((*_CONNECTING, *_DYING), "... invalid token format"),
    ),
    *_node(causes.CA_MISMATCH, "token CA hash d|oes not match the Cluster CA certificate hash"),
)

_WAY_TO_THE_SERVER = (
    *_node(
        causes.WRONG_URL,
        # RKE2's API server, on port 6443, wants credentials even for this.
        *_after(("failed to get CA certs ... /cacerts:",), "401", "403", "404"),
        "failed to get CA certs: ... HTTP response to HTTPS client",
        *_after(
            _FAILING,
            "... --server is required",
            "... only https:// URLs are supported",
            "... Invalid server url",
        ),
    ),
    *_node(
        causes.WRONG_CLOCK,
        *_after(
            ("CA cert validation failed:", "failed to get CA certs:", *_CONNECTING),
            "... x509: certificate has e|xpired or is not yet valid",
        ),
    ),
    *_node(
        causes.UNTRUSTED_SERVER,
        *_after(("CA cert validation failed:", "failed to get CA certs:"), "... x509:"),
    ),
    *_node(causes.SERVER_BUSY, "failed to get CA certs ... /cacerts: 503| Service Unavailable"),
    *_node(
        causes.UNREACHABLE,
        "failed to get CA c|erts",
        *_after(("CA cert validation failed:",), *_NO_ANSWER),
    ),
    *_node(causes.NO_TUNNEL, "level=error ... Remotedialer proxy error ... dial tcp"),
)

_FROM_AN_AGENT = (
    *_node(
        causes.REJECTED,
        "Node password r|ejected",
        *_after(_WAITING, "... Node pa|ssword rejected"),
        # `systemctl status` cuts the middle out of the line, and leaves this.
        "{ellipsis} ... node-id flag",
    ),
    *_node(causes.NODE_DELETED, "Node authorization re|jected"),
    *_node(causes.PASSWORD_FILE, "Unable to write password file", "remove old password file"),
    *_node(causes.PASSWORD_FILE, *_after(_WAITING, "... /etc/rancher/node/password:")),
    *_node(causes.PASSWORD_DIRECTORY, *_after((*_WAITING, *_DYING), "... mkdir /etc/rancher")),
    *_node(causes.SECOND_KUBELET, f'{_LEASE_CONFLICT} "{{node}}": the object has b|een modified'),
    *_node(causes.DAMAGED_KEYS, "error loading key from ... agent/{file}"),
    *_node(
        causes.UNWRITABLE_KEYS,
        *_after(
            _WAITING,
            "... failed to write cert",
            "... failed to write key",
            "... failed to write node",
            "... open ... agent/{file}:",
        ),
    ),
    *_node(causes.BAD_REQUEST, "kubelet.crt: 400| Bad Request"),
    *_node(causes.SERVER_BUSY, "kubelet.crt: 503| Service Unavailable", "kubelet.crt: 429"),
    *_node(
        causes.UNAUTHORIZED,
        "kubelet.crt: 401| Unauthorized",
        "level=error ... /config: 401 U|nauthorized",
        *_after(_WAITING, "... 401 U|nauthorized", "... not authorized"),
    ),
    *_node(
        causes.from_server_error(server_errors.BAD_TOKEN),
        *_after(_WAITING, "... /config: 403 F|orbidden", "... from server: forbidden"),
    ),
    # The request's own address comes first, so that a local timeout is not taken for this.
    *_node(causes.UNREACHABLE, *_after(tuple(_after(_CONNECTING, '... "https://')), *_NO_ANSWER)),
)

# {node} is the name in the certificate or of the old Node, and {name} is the one in use now.
_CHANGED_NAME = (
    *_node(
        causes.KUBELET_NAME,
        'node "{node}" is not allowed to modify node| "{name}"',
        'node "{node}" cannot modify node| "{name}"',
        'is forbidden: node "{node}" is| not allowed to modify node',
        '"{name}" is forbidden: node {bare_node} cannot modify node',
        "node {bare_node} cannot modify node {bare_name}",
        "node '{node}' cannot read '|{name}', only its own Node object",
        f'"{{name}}" is forbidden: User "system:node:{{node}}" ... {_OWN_ONLY}',
        f'User "system:node:{{node}}" ... {_OWN_ONLY}',
        _OWN_ONLY,
        'is forbidden: node "{node}" can only create pods with| spec.nodeName set to itself',
    ),
    # Only a kubelet's certificate names a node. A pod's may also be for a host name and localhost.
    *_server(
        causes.RENAMED, *_after(("dialing backend: ...", ":10250 ...", "{start}"), _OTHER_NAME)
    ),
)

# Last, because they fit whatever follows a known opening.
_REASON_UNKNOWN = (
    *_server(causes.VALIDATION_FAILED, *_after(VERIFYING, "{more}")),
    *_server(
        causes.PROBABLE_MISMATCH,
        "unable to verify pa|ssword for node {node}:",
        "unable to verify ha|sh for node '{node}':",
    ),
    *_server(
        causes.VALIDATION_FAILED,
        *_after(CREATING, 's|ecrets "{name}"{end}'),
        *_after(CREATING, "I|nternal error occurred: failed calling{end}"),
    ),
    *_server(causes.TRANSIENT, *_after(CREATING, "{more}")),
    *_node(
        causes.VALIDATION_FAILED, f"NodePasswordValidationFailed ... Def|{DEFERRED[3:]} failed:"
    ),
    *_node(causes.DAMAGED_KEYS, "kubelet.crt: failed to create cert|ificate request{more}"),
    *_node(causes.SERVER_BUSY, *_after(_WAITING, "... 503 Service{more}")),
    *_node(causes.AGENT_WAITING, *_after(_WAITING, "{more}")),
    *_node(
        causes.ETCD_JOIN_FAILED,
        *_after(("ETCD join failed:", "etcd cluster join failed:"), "{more}"),
        *_after(_DYING, "... joining etcd cluster:{more}"),
        *_after((*_DYING, '"level":"fatal"'), "... member count is unequal"),
    ),
    *_node(
        causes.ETCD_JOIN_WAITS,
        "Waiting for other members to finish joining etcd cluster",
        "Waiting to retrieve etcd cluster member list",
    ),
    # The agent logs these below the error level, and a healthy start has a few of each.
    *_node(
        causes.REPEATED_ERROR,
        "Waiting to retrieve kube-proxy configuration{more}",
        "Waiting for containerd startup{more}",
        "Failed to test data store connection{more}",
        "Failed to test etcd connection{more}",
        "Unable to register node{more}",
        "{unit}: Scheduled restart job",
    ),
)

SIGNATURES = (
    *_NO_FAILURE,
    *_FROM_A_SERVER,
    *_ETCD,
    *_TOKEN,
    *_WAY_TO_THE_SERVER,
    *_FROM_AN_AGENT,
    *_CHANGED_NAME,
    *_REASON_UNKNOWN,
)

# scan.py passes on only the lines whose letters contain one of these, so every signature must
# contain one before its |. Each anchor costs a pass over the whole log; a long one costs less.
ANCHORS = (
    b"nodepassword",
    b"passwordfile",
    b"usernamepasswordcombination",
    b"unabletoverify",
    b"unabletolocatehash",
    b"toretrieve",
    b"failedtoconfigureagent",
    b"runningkube",
    b"isupandrunning",
    b"remotedialerconnectedtoproxy",
    b"healed",
    b"kubeletcrt",
    b"errorloadingkeyfrom",
    b"sendinghttp",
    b"failedcallingwebhook",
    b"admissionwebhook",
    b"failedtoauthenticaterequest",
    b"nodeauthorizationre",
    b"tokencahashd",
    b"runtimecorenotr",
    b"nodenamenotset",
    b"headernodenamed",
    b"nodeidflag",
    b"modifynode",
    b"isforbiddennode",
    b"cannotread",
    b"canonlyaccess",
    b"certificateisvalidfor",
    b"failedtogetcac",
    b"validationfailed",
    b"failedtovalidateconnection",
    b"duplicatenodenamef",
    b"notamemberofthee",
    b"removedfromthecluster",
    b"joinfailed",
    b"memberstofinishjoiningetcd",
    b"waitingforcontainerdstartup",
    b"encryptedwithd",
    b"failedtonormalize",
    b"serverbootstrap",
    b"failedtotest",
    b"unabletoregisternode",
    b"scheduledrestartjob",
    b"cannotbefulfilledonleases",
    b"levelerror",
    b"levelfatal",
)
