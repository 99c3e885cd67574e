"""The log messages that `doctor` knows. The first that fits a message decides.

Case, blanks and line breaks do not count. In a text:
    ...       stands for a stretch of anything
    |         the line may be cut short anywhere after this
    {more}    something follows, which is not shown
    {end}     nothing follows
    {node}    the node that the message is about; the other fields are in matching.py
"""

from typing import Literal, NamedTuple

from nodepw_agent.diagnose import causes
from nodepw_agent.findings import Finding
from nodepw_agent.supervisor.server_errors import UNREADABLE_HASH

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


DEFERRED = "Deferred node password secret validation"
_VERIFY = "unable to verify password for node {node}:"
_VERIFY_OLD = "unable to verify hash for node '{node}':"
_CREATING = (
    "Failed to ensure node-password secret for node {node}:",
    "Failed to migrate node-password secrets:",
    f"{DEFERRED} failed:",
)
_WAITING = (
    "Waiting to retrieve agent configuration; server is not ready:",
    "Failed to retrieve agent config:",
    "Failed to configure agent:",
)
_WEBHOOK = ('... failed calling w|ebhook "{webhook}"', '... admission w|ebhook "{webhook}" denied')
_OWN_ONLY = "can only access ... with the same| name as the requesting node"
_API_TROUBLE = (
    "... timed out",
    "... deadline exceeded",
    "... timeout",
    "... connection refused",
    "... connection reset",
    "... etcdserver:",
    "... unable to handle the request",
)

SIGNATURES = (
    *_node(causes.VALIDATED, f"{DEFERRED} c|omplete", "NodePasswordValidationCom|plete"),
    *_node(causes.KUBELET_STARTED, "Running kubelet --"),
    *_server(
        causes.ROUTINE,
        "Failed calling webhook, failing open{more}",
        "Adding node OwnerReference to node-password secret",
        "Migrating node-password secret",
    ),
    *_server(
        causes.SECRET_GONE,
        'Unable to remove node password: secrets "{node}.node-p|assword',
        "Unable to remove node password|:",
    ),
    *_server(causes.SECRET_SWEPT, "Deleted orphaned node-password| secret {node}.node-password"),
    *_server(causes.SWEEP_FAILED, "delete orphaned node-password| secret {node}.node-password"),
    *_server(
        causes.MISMATCH,
        *_after((_VERIFY, _VERIFY_OLD), "h|ash does not match"),
        "Node password validation failed for '|{node}'",
        "Node password validation failed for| [{node}]",
        f"{DEFERRED} failed: ... hash does n|ot match",
    ),
    *_server(
        causes.LOCAL_MISMATCH,
        "unable to verify local node password: ... node '{node}'",
        "unable to verify local| node password",
    ),
    *_server(
        causes.CORRUPT_HASH,
        f"{_VERIFY} password h|ash not found in node secret",
        *_after((_VERIFY, _VERIFY_OLD), *UNREADABLE_HASH),
        "unable to locate hash data| for node secret '{node}.node-password",
    ),
    *_server(
        causes.WEBHOOK,
        *_after((*_CREATING, _VERIFY, "Sending HTTP ... 403 response"), *_WEBHOOK),
        # Old servers log the bare error. Only its name then tells it from any other webhook's.
        'failed calling webhook "{secrets_webhook}"',
        'admission webhook "{secrets_webhook}" d|enied the request',
    ),
    *_server(causes.CACHE_RACE, 'secrets "{node}.node-password.{name}" al|ready exists'),
    *_server(causes.CREATE_REFUSED, *_after(_CREATING, "... is forbidden")),
    *_server(causes.TRANSIENT, *_after((*_CREATING, _VERIFY), *_API_TROUBLE)),
    *_server(causes.EMPTY_PASSWORD, "node password not s|et"),
    *_server(causes.EMPTY_NAME, "node name not set"),
    *_server(causes.NAME_MISMATCH, "header node name d|oes not match auth node name"),
    *_server(
        causes.NODE_DELETED,
        'unable to verify node identity: ... "{node}" n|ot found',
        "unable to verify node i|dentity",
    ),
    *_server(
        causes.BAD_TOKEN,
        "Failed to authenticate request from ... invalid u|sername/password combination",
        "invalid username/password combination",
        "Sending HTTP ... 401 response ... not a|uthorized",
        "Sending HTTP ... 403 response to {address}: forb|idden",
    ),
    *_node(causes.PASSWORD_FILE, "unable to read node password f|ile"),
    *_server(causes.SERVER_STARTING, "runtime core not r|eady"),
    *_node(
        causes.REJECTED,
        "Node password r|ejected",
        *_after(_WAITING, "... Node pa|ssword rejected"),
        # What `systemctl status` leaves of it.
        "{ellipsis} ... node-id flag",
    ),
    *_node(causes.NODE_DELETED, "Node authorization re|jected"),
    *_node(causes.CA_MISMATCH, "token CA hash d|oes not match the Cluster CA certificate hash"),
    *_node(causes.PASSWORD_FILE, "Unable to write password file", "remove old password file"),
    *_node(causes.DAMAGED_KEYS, "error loading key from ... agent/{file}"),
    *_node(causes.BAD_REQUEST, "kubelet.crt: 400| Bad Request"),
    *_node(causes.SERVER_BUSY, "kubelet.crt: 503| Service Unavailable", "kubelet.crt: 429"),
    *_node(causes.BAD_TOKEN, *_after(_WAITING, "... 401 U|nauthorized", "... not authorized")),
    *_node(
        causes.NAME_MISMATCH,
        'node "{node}" is not allowed to modify node| "{name}"',
        'node "{node}" cannot modify node| "{name}"',
        'is forbidden: node "{node}" is| not allowed to modify node',
        "node '{node}' cannot read '|{name}', only its own Node object",
        f'User "system:node:{{node}}" ... {_OWN_ONLY}',
        _OWN_ONLY,
    ),
    # From here on, only the opening is known.
    *_server(causes.VALIDATION_FAILED, *_after((_VERIFY, _VERIFY_OLD), "{more}")),
    *_server(
        causes.PROBABLE_MISMATCH,
        "unable to verify pa|ssword for node {node}:",
        "unable to verify ha|sh for node '{node}':",
    ),
    *_server(
        causes.VALIDATION_FAILED,
        *_after(_CREATING, 's|ecrets "{name}"{end}'),
        *_after(_CREATING, "I|nternal error occurred: failed calling{end}"),
    ),
    *_server(causes.TRANSIENT, *_after(_CREATING, "{more}")),
    *_node(
        causes.VALIDATION_FAILED, f"NodePasswordValidationFailed ... Def|{DEFERRED[3:]} failed:"
    ),
    *_node(causes.DAMAGED_KEYS, "kubelet.crt: failed to create cert|ificate request{more}"),
    *_node(causes.SERVER_BUSY, *_after(_WAITING, "... 503 Service{more}")),
    *_node(causes.AGENT_WAITING, *_after(_WAITING, "{more}")),
)

# A log is searched for these alone, in its letters. Each costs a pass over all of it, and a
# longer one a faster pass. Every signature has one before its |.
ANCHORS = (
    b"nodepassword",
    b"passwordfile",
    b"usernamepasswordcombination",
    b"unabletoverify",
    b"unabletolocatehash",
    b"retrieveagentconfig",
    b"failedtoconfigureagent",
    b"runningkubelet",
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
)
