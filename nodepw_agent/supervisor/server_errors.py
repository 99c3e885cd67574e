"""The one table of a server's errors: how each is worded, what it means and what to do.

`check` meets them in replies (`error_in_reply`), `cluster audit` in events (`error_in`), and
`doctor` in logs (`ServerError.log_texts`). The first row that fits decides.

A text is matched in any case, and is written in the notation of doctor's signatures:
    ...       stands for a stretch of anything
    {node}    the node's name; other fields in braces stand for one word
    |         a log line may be cut short anywhere after this
"""

import re
from functools import cache
from typing import NamedTuple

from nodepw_agent.findings import Finding, Severity
from nodepw_agent.host.root import Root
from nodepw_agent.supervisor import advice

DEFERRED = "Deferred node password secret validation"
# What a server says ahead of the reason when it could not verify a password, or create a Secret.
VERIFYING = (
    "unable to verify password for node {node}:",
    "unable to verify hash for node '{node}':",
)
CREATING = (
    "Failed to ensure node-password secret for node {node}:",
    "Failed to migrate node-password secrets:",
    f"{DEFERRED} failed:",
)
# Go's errors for a hash that cannot be parsed. They count only directly after VERIFYING: further
# on, an EOF belongs to a failed request to the API server, and the Secret may be sound.
UNREADABLE_HASH = (
    "input does not match format",
    "newline in input does not match format",
    "expected space in input",
    "unexpected EOF",
    "EOF",
    "unexpected newline",
    "expected integer",
    "integer overflow",
    "unsigned integer overflow",
    "strconv.ParseUint:",
    "strconv.ParseInt:",
    "no hex data",
    "illegal hex digit",
    "illegal base64",
    "hash version",
    "scrypt:",
)


class ServerError(NamedTuple):
    code: str
    severity: Severity
    meaning: str
    fix: str  # A template for advice.fill.
    # Wordings that mean this error wherever they appear.
    texts: tuple[str, ...] = ()
    # Wordings that other programs use too. In a log they count only after one of `openings`.
    reasons: tuple[str, ...] = ()
    openings: tuple[str, ...] = ()
    # Whether a 403 with this error means that the node stays out until someone acts.
    refuses: bool = False
    # The code that `check` has always given this error, where that differs.
    code_in_check: str = ""

    @property
    def log_texts(self) -> tuple[str, ...]:
        return (*_after(self.openings, *(f"... {each}" for each in self.reasons)), *self.texts)

    @property
    def cause(self) -> Finding:
        """Its fix is still a template."""
        return Finding(self.code, self.severity, self.meaning, self.fix)

    def finding(self, node: str = "NODE", root: Root | None = None) -> Finding:
        """`node` goes into a command line as it is, so it must be a valid name."""
        return self.cause._replace(fix=advice.fill(self.fix, root, node))


def _after(openings: tuple[str, ...], *endings: str) -> tuple[str, ...]:
    return tuple(f"{opening} {ending}" for opening in openings for ending in endings)


_LOST_OR_TAKEN = (
    "The node's password is not the one in its Secret. Either it lost its password, or another "
    "machine has taken its name (a duplicate name)."
)
# Only a server is let in first and checked later. Stopping it could take away the only API server.
SERVER_MISMATCH = ServerError(
    "password-mismatch",
    "error",
    f"{_LOST_OR_TAKEN} It is a server, and was let in before the check: leave it running.",
    advice.replace_secret(try_healing=True),
    (
        *_after(_after((f"{DEFERRED} failed:",), *VERIFYING), "h|ash does not match"),
        f"{DEFERRED} failed: ... hash does n|ot match",
    ),
    refuses=True,
)
MISMATCH = ServerError(
    "password-mismatch",
    "error",
    _LOST_OR_TAKEN,
    advice.drop_secret("nodepw-agent cluster repair {node} --yes"),
    (
        *_after(VERIFYING, "h|ash does not match"),
        "Node password validation failed for '|{node}'",
        "Node password validation failed for| [{node}]",
    ),
    reasons=("hash does not match",),
    refuses=True,
)
LOCAL_MISMATCH = ServerError(
    "password-mismatch",
    "error",
    "A request under a server's own name had a password other than that server's own.",
    "Rename the other machine that uses the server's name. If there is none, restart the server.",
    (
        "unable to verify local node password: ... node '{node}'",
        "unable to verify local| node password",
    ),
    refuses=True,
    code_in_check="duplicate-name",
)
CORRUPT_HASH = ServerError(
    "corrupt-hash",
    "error",
    "The node's Secret holds no hash that the server can read, so no password is accepted.",
    "1. On the node, run: {run[hash]}\n"
    "2. Give what it prints as HASH: nodepw-agent cluster repair {node} --hash 'HASH' --yes",
    (
        f"{VERIFYING[0]} password h|ash not found in node secret",
        *_after(VERIFYING, *UNREADABLE_HASH),
        "unable to locate hash data| for node secret '{node}.node-password",
    ),
    reasons=("hash not found in node secret", "unable to locate hash data"),
    refuses=True,
)
WEBHOOK = ServerError(
    "webhook-blocks-secret",
    "error",
    "An admission webhook keeps Secrets from being created. Older servers then refuse each new "
    "node, and newer ones admit it unchecked. The password is not at fault.",
    advice.MEND_WEBHOOK,
    # Old servers log the bare error. Only the webhook's name then shows that it is about Secrets.
    (
        'failed calling webhook "{secrets_webhook}"',
        'admission webhook "{secrets_webhook}" d|enied the request',
    ),
    reasons=('failed calling w|ebhook "{webhook}"', 'admission w|ebhook "{webhook}" denied'),
    openings=(*CREATING, VERIFYING[0], "Sending HTTP ... 403 response"),
    refuses=True,
)
CACHE_RACE = ServerError(
    "secret-cache-race",
    "info",
    "The server tried to create a Secret that its cache did not show yet. That is harmless.",
    "",
    ('secrets "{node}.node-password.{name}" al|ready exists',),
    reasons=("already exists",),
)
CREATE_REFUSED = ServerError(
    "secret-create-refused",
    "error",
    "A permission, quota or policy keeps the node's Secret from being created.",
    advice.MEND_POLICY,
    reasons=("is forbidden",),
    openings=(*CREATING, VERIFYING[0]),
    refuses=True,
)
TRANSIENT = ServerError(
    "apiserver-transient",
    "warning",
    "A request to the API server failed, which says nothing about the password.",
    advice.WAIT_FOR_API,
    reasons=(
        "timed out",
        "deadline exceeded",
        "timeout",
        "connection refused",
        "connection reset",
        "etcdserver:",
        "unable to handle the request",
    ),
    openings=(*CREATING, VERIFYING[0]),
)
EMPTY_PASSWORD = ServerError(
    "empty-password",
    "error",
    "The node's password file is empty, as a power cut can leave it. The agent never refills it.",
    advice.REFILL_PASSWORD,
    ("node password not s|et",),
    code_in_check="server-error",
)
EMPTY_NAME = ServerError(
    "empty-name",
    "error",
    "The agent sent no node name.",
    "Give the machine a host name, or set node-name in the agent's configuration.",
    ("node name not set",),
    code_in_check="server-error",
)
NAME_MISMATCH = ServerError(
    "name-mismatch",
    "error",
    "The node's certificate is for one name, and it now calls itself another.",
    advice.RESTORE_NAME,
    ("header node name d|oes not match auth node name",),
)
NODE_DELETED = ServerError(
    "node-deleted",
    "warning",
    "The Node was deleted from the cluster, or the agent's certificate is no longer accepted.",
    "If the machine is to stay, restart its agent's unit with a valid token. Otherwise stop it.",
    (
        'unable to verify node identity: ... "{node}" n|ot found',
        "unable to verify node i|dentity",
    ),
)
BAD_TOKEN = ServerError(
    "bad-token",
    "error",
    "The server does not accept the node's join token. The node password is not at fault.",
    advice.USE_AGENT_TOKEN,
    (
        "Failed to authenticate request from ... invalid u|sername/password combination",
        "invalid username/password combination",
        "Sending HTTP ... 401 response ... not a|uthorized",
        "Sending HTTP ... 403 response to {address}: forb|idden",
    ),
)
PASSWORD_FILE = ServerError(
    "damaged-agent-files",
    "error",
    "The server could not read its own node password file.",
    "On that server, make /etc/rancher/node/password readable, and restart its unit. "
    "Do not delete the file.",
    ("unable to read node password f|ile",),
    code_in_check="server-error",
)
STARTING = ServerError(
    "apiserver-transient",
    "info",
    "The server put off requests while it started.",
    advice.WAIT_FOR_API,
    ("runtime core not r|eady",),
    code_in_check="server-not-ready",
)

ERRORS = (
    LOCAL_MISMATCH,
    SERVER_MISMATCH,
    MISMATCH,
    CORRUPT_HASH,
    WEBHOOK,
    CACHE_RACE,
    CREATE_REFUSED,
    # Ahead of TRANSIENT's loose wordings, which could be part of a node's name.
    NODE_DELETED,
    TRANSIENT,
    EMPTY_PASSWORD,
    EMPTY_NAME,
    NAME_MISMATCH,
    BAD_TOKEN,
    PASSWORD_FILE,
    STARTING,
)

# For replies whose text is in no row, and which only their HTTP status explains.
BUSY = STARTING._replace(
    meaning="The server is starting, or too busy to answer.", fix="Try again shortly.", texts=()
)
UNEXPLAINED_REFUSAL = ServerError(
    "rejected-cause-unknown",
    "error",
    "The server's reason is not one that nodepw-agent knows.",
    "Delete nothing yet. On a server, run: nodepw-agent doctor",
    refuses=True,
)
UNEXPECTED_REPLY = ServerError(
    "server-error",
    "warning",
    "That is not how a supervisor answers.",
    "Check that `server` is the address of a supervisor, then read that server's log.",
)


def error_in(said: str) -> ServerError | None:
    """For text that is known to be about a node password: a reply, or an event's whole message."""
    said = " ".join(said[:4096].split())
    # The name is left out, since a node may be called `timeout-test`.
    unnamed = re.sub(r"(?i)(for node )\S+:", r"\1N:", said)
    for error in ERRORS:
        if _pattern(error.texts).search(said) or _pattern(error.reasons).search(unnamed):
            return error
    return None


def error_in_reply(status: int, said: str) -> ServerError:
    """For any reply but a 200."""
    if known := error_in(said):
        return known
    # v1.22 answers a wrong token that comes with a kubelet's certificate with an empty 403.
    if status == 401 or (status == 403 and said.strip().lower() in ("", "forbidden")):
        return BAD_TOKEN
    return {403: UNEXPLAINED_REFUSAL, 429: BUSY, 503: BUSY}.get(status, UNEXPECTED_REPLY)


@cache
def _pattern(texts: tuple[str, ...]) -> re.Pattern[str]:
    def translate(text: str) -> str:
        pieces = re.split(r"( ?\.\.\. ?|\{\w+\})", text.replace("|", ""))
        return "".join(
            ".{0,300}?" if "..." in piece else r"\S{1,300}?" if "{" in piece else re.escape(piece)
            for piece in pieces
        )

    return re.compile("|".join(map(translate, texts)) or "(?!)", re.IGNORECASE)
