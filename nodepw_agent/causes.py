"""Why a server keeps a node out, and what to do about it.

Commands supply the evidence: a `Cause` from the table below, and a `KnownNode`. `remedy` gives the
steps. Knowing more about the node only leaves out the ways that do not apply to it.

To add a cause, add a row to the table, and to `SERVER_ERRORS` if a server reports it in words.
"""

import re
import shlex
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from nodepw_agent.agent.names import as_yaml, split_id
from nodepw_agent.agent.profiles import DISTROS
from nodepw_agent.findings import (
    Finding,
    Fix,
    Severity,
    kubectl_command,
    on_cluster,
    on_node,
)


class EtcdPlace(NamedTuple):
    """A server's place in etcd, as the cluster's Nodes show it."""

    members: int  # Itself included.
    others_ready: int
    # Whether its Node has the annotation of an earlier removal. Deleting it then leaves the member.
    was_removed_before: bool = False
    # Whether it was started without `server`. None if its Node does not say.
    is_first: bool | None = None


class KnownNode(NamedTuple):
    """What a command knows of a node. Names go into command lines, so they must be valid."""

    name: str = "NODE"
    ready: bool | None = None  # None if it is not known whether the machine is running.
    is_server: bool = False
    is_windows: bool = False
    is_etcd: bool = False
    etcd: EtcdPlace | None = None  # None unless all Nodes were read.
    provider_id: str = ""
    is_cordoned: bool = False
    distros: tuple[str, ...] = ()  # rke2 or k3s. Both, if the name has a Secret of each.
    may_heal: bool = True  # False if that was tried, or the node does not run nodepw-agent.
    can_create_secrets: bool = True
    new_name: str = "NEW"  # What a renamed node calls itself now.
    unit: str = ""
    certificate_file: str = ""  # The kubelet's client certificate.


class Cause(NamedTuple):
    code: str
    severity: Severity
    meaning: str
    steps: "Fix | Callable[[KnownNode], Fix]" = ""
    # How a server words it, in the notation of `wording_pattern`.
    wordings: tuple[str, ...] = ()
    # Words that other programs use too. In a log they count only after one of `openings`.
    reasons: tuple[str, ...] = ()
    openings: tuple[str, ...] = ()
    # Whether a 403 with this cause keeps the node out until someone acts. If not, `check` gives no
    # verdict for it.
    refuses: bool = False
    code_in_check: str = ""  # Where `check` documents another code for it.

    def finding(self, node: KnownNode) -> Finding:
        return Finding(self.code, self.severity, self.meaning, remedy(self, node), node.name)


def remedy(cause: Cause, node: KnownNode) -> Fix:
    return cause.steps(node) if callable(cause.steps) else cause.steps


def numbered(*steps: Fix) -> Fix:
    """Empty steps are left out."""
    return lines(*((f"{number}. ", step) for number, step in enumerate(filter(None, steps), 1)))


def lines(*parts: Fix) -> Fix:
    """Empty parts are left out."""
    return tuple(piece for part in parts if part for piece in ("\n", part))[1:]


# A Secret that does not fit


def _let_in(node: KnownNode) -> Fix:
    if not node.can_create_secrets:
        return mend_secret(node)
    heal = ("On the node, try the passwords that it had before: ", on_node("check", "--heal"))
    return numbered(
        "Make sure that no other machine uses the name. Rename a second machine instead.",
        heal if node.may_heal and not node.is_windows else "",
        mend_secret(node),
    )


def mend_secret(node: KnownNode) -> Fix:
    """The Secret of a running machine is replaced, since another could take its name while free."""
    if not node.can_create_secrets:
        return (
            "Keep the Secret for now: it could not be created again. Mend that first, then run: ",
            on_cluster("audit", node.name),
        )
    if node.ready or node.is_server:
        return replace_secret(node)
    if node.ready is False:
        return _delete_secret(node)
    return lines(
        ("For an agent whose Node is not Ready: ", _delete_secret(node)),
        ("   For a server, or a Node that is Ready: ", replace_secret(node)),
    )


def delete_secret_unchecked(node: KnownNode) -> Fix:
    secrets = [f"{node.name}.node-password.{each}" for each in node.distros or DISTROS]
    either = [] if node.distros else ["--ignore-not-found"]
    return kubectl_command("-n", "kube-system", "delete", "secret", *secrets, *either)


def _delete_secret(node: KnownNode) -> Fix:
    return lines(
        (
            "Delete the Secret. The next agent to use the name then registers its password: ",
            on_cluster("repair", node.name, "--yes"),
        ),
        (
            "   With kubectl alone, which checks nothing and keeps no copy: ",
            delete_secret_unchecked(node),
        ),
        ("   ", inheritance(node), " ", avoid_inheritance(node)) if inheritance(node) else "",
    )


def replace_secret(node: KnownNode) -> Fix:
    """How to make the Secret fit the password that the node has. It stops nothing."""
    if node.is_windows:
        return (
            "nodepw-agent cannot get a hash on Windows. Delete the Secret, then restart the "
            "agent there at once: ",
            on_cluster("repair", node.name, "--force", "--yes"),
        )
    by_hand = (
        ("on the node, print its password's hash: ", on_node("hash")),
        # A hash holds a $, so it needs the quotes.
        ("\n   Give that as HASH: ", on_cluster("repair", node.name), " --hash 'HASH' --yes"),
    )
    if not node.ready:
        return ("To replace the Secret, ", by_hand)
    return (
        "Put the node's own hash in its Secret: ",
        on_cluster("repair", node.name, "--from-node", "--yes"),
        ("\n   Or, without the chart, ", by_hand),
    )


def let_many_in(repair_command: Fix) -> Fix:
    """The remedy for a mismatch, for several agents at once."""
    return numbered(
        "Make sure that no two machines use one of these names.",
        (
            "Once their Nodes are not Ready, delete their Secrets. The next agent to use each name "
            "registers its password, and until then any holder of the join token can. To read the "
            "plan first, leave out --yes: ",
            repair_command,
        ),
    )


# Deleting a Node, which only an operator does


def inheritance(node: KnownNode) -> str:
    """What a new machine would take over from this Node. Empty if that does no harm."""
    kept = ["its cordon"] if node.is_cordoned else []
    # RKE2's and K3s's own provider makes the id from the name, so it fits any machine.
    if node.provider_id and not node.provider_id.startswith(("rke2://", "k3s://")):
        kept.append(f"the old machine's providerID ({node.provider_id}), which cannot be changed")
    if not kept:
        return ""
    return (
        f"A new machine that takes the name {node.name} inherits its Node: its taints and labels, "
        f"and {' and '.join(kept)}. Deleting the Node avoids that."
    )


def avoid_inheritance(node: KnownNode) -> Fix:
    return ("Do so only if the old machine is gone for good. ", delete_node(node))


def delete_node(node: KnownNode) -> Fix:
    if node.is_etcd:
        return (
            "Deleting a server's Node removes its etcd member. This checks that etcd can spare "
            "it, and prints the commands: ",
            on_cluster("audit", node.name),
        )
    return delete_nodes(node.name)


def delete_nodes(*names: str) -> Fix:
    """For Nodes whose etcd member, if they have one, is meant to go."""
    return (
        "Local volumes, such as local-path's, are tied to a Node's name, and pods that use them "
        "cannot run under another. Look for any in `",
        kubectl_command("describe", "pv"),
        "`. Then delete the Node: ",
        kubectl_command("delete", "node", *names),
    )


def _rejoin_etcd(node: KnownNode) -> Fix:
    place = node.etcd
    if place and place.others_ready <= place.members // 2:
        return (
            f"Do not delete its Node. Removing a member needs {place.members // 2 + 1} of etcd's "
            f"{place.members}, and the others that are Ready number {place.others_ready}. Bring "
            "the others back, then run: ",
            on_cluster("audit", node.name),
            "\nIf there are none to bring back, restore a snapshot, as docs/cluster.md describes.",
        )
    first_server = (
        "Before it starts again, set `server` in its configuration to another server. Without "
        "that it founds a new cluster. If it has done so, stop it, and move server/ and agent/ "
        "out of its data directory."
    )
    if not place or place.is_first is None:
        first_server = f"If it was the first server: {first_server}"
    elif place.is_first:
        first_server = f"It was the first server. {first_server}"
    else:
        first_server = ""
    checks = (
        "If another running machine has this name, give the new one another `node-name`, and stop "
        "here. Go on only if the old server's database is gone for good.",
        first_server,
    )
    if not place:
        return numbered(
            *checks,
            (
                "Remove its old member, by deleting its Node. If it has none, use `etcdctl member "
                "remove`. This checks that etcd can spare it, and prints the commands: ",
                on_cluster("audit", node.name),
            ),
        )
    keys = (f"etcd.{each}.cattle.io/removed-node-name-" for each in node.distros or DISTROS)
    clear_annotation = (
        "Take off the annotation that an earlier removal left, or the member would stay: ",
        kubectl_command("annotate", "node", node.name, *keys),
    )
    return numbered(
        *checks,
        clear_annotation if place.was_removed_before else "",
        (
            "Its member and its Secret go with its Node, and it rejoins in about a minute. ",
            delete_nodes(node.name),
        ),
    )


# Names, and the node's own files

RESTART = "Restart the agent's unit."
HOLD_NAME = ("Hold the name from now on: ", on_node("install"))


def name_setting(name: str) -> str:
    """If the name ends in an id, `with-node-id` would add it a second time."""
    without_id = ", with `with-node-id` off" if split_id(name)[1] else ""
    return f"`node-name: {as_yaml(name)}` in the agent's configuration{without_id}"


def take_name_back(node: KnownNode) -> tuple[Fix, ...]:
    """Steps for `numbered`."""
    return (
        f"On the machine, set {name_setting(node.name)}. Remove any hostname-override from "
        "kubelet-arg.",
        RESTART,
        HOLD_NAME,
    )


def _drop_certificate(node: KnownNode) -> Fix:
    """With a bootstrap token, an agent whose certificate is refused never tries without it."""
    file, unit = node.certificate_file, node.unit
    where = "" if file else ". Unless `data-dir` is set, that is"
    if len(node.distros) == 1:
        file = file or f"/var/lib/rancher/{node.distros[0]}/agent/client-kubelet.crt"
        unit = unit or f"{node.distros[0]}-agent"
    delete = "Delete the kubelet's certificate, agent/client-kubelet.crt in its data directory"
    return numbered(
        "If the machine is not to stay, stop its agent. Otherwise see that its token is still "
        "valid: a bootstrap token expires.",
        f"{delete}{where}: {shlex.join(('rm', file))}" if file else f"{delete}.",
        f"Restart the agent: {shlex.join(('systemctl', 'restart', unit))}" if unit else RESTART,
    )


USE_AGENT_TOKEN = (
    "Give the node the agent token: server/agent-token in a server's data directory. "
    "token-file wins over token, and a bootstrap token expires. Then restart the agent's unit."
)
WAIT_FOR_API = "It is retried by itself. If it goes on, look at the API server and etcd."

# The table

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
_UNREADABLE_HASH = (
    *("input does not match format", "newline in input", "expected space in input"),
    *("unexpected EOF", "EOF", "unexpected newline"),
    *("expected integer", "integer overflow", "unsigned integer overflow", "strconv.Parse"),
    *("no hex data", "illegal hex digit", "illegal base64", "hash version", "scrypt:"),
)


def after(openings: tuple[str, ...], *endings: str) -> tuple[str, ...]:
    return tuple(f"{opening} {ending}" for opening in openings for ending in endings)


MISMATCH = Cause(
    "password-mismatch",
    "error",
    "The node's password is not the one in its Secret. Either it lost its password, or another "
    "machine has taken its name (a duplicate name).",
    _let_in,
    (
        *after(VERIFYING, "hash does not match"),
        "Node password validation failed for '{node}'",
        "Node password validation failed for [{node}]",
    ),
    reasons=("hash does not match",),
    refuses=True,
)
# Only a server is let in first and checked later.
SERVER_MISMATCH = Cause(
    "password-mismatch",
    "error",
    f"{MISMATCH.meaning} It is a server: leave it running.",
    lambda node: _let_in(node._replace(is_server=True)),
    after((f"{DEFERRED} failed:",), *after((*VERIFYING, "..."), "hash does not match")),
    refuses=True,
)
LOCAL_MISMATCH = Cause(
    "password-mismatch",
    "error",
    "A request under a server's own name had a password other than that server's own.",
    "Rename the other machine that uses the server's name. If there is none, restart the server.",
    ("unable to verify local node password: ... node '{node}'", "unable to verify local"),
    refuses=True,
    code_in_check="duplicate-name",
)
CORRUPT_HASH = Cause(
    "corrupt-hash",
    "error",
    "The node's Secret holds no hash that the server can read, so no password is accepted.",
    mend_secret,
    (
        f"{VERIFYING[0]} password hash not found",
        *after(VERIFYING, *_UNREADABLE_HASH),
        "unable to locate hash data for node secret '{node}.node-password",
        "unable to locate hash data",
    ),
    reasons=("hash not found in node secret",),
    refuses=True,
)
WEBHOOK = Cause(
    "webhook-blocks-secret",
    "error",
    "An admission webhook keeps Secrets from being created. Older servers then refuse each new "
    "node, and newer ones admit it unchecked. The password is not at fault.",
    (
        "Delete no Secret while this lasts: it could not be created again. Find the webhook with `",
        kubectl_command("get", "validatingwebhookconfigurations,mutatingwebhookconfigurations"),
        "`, and bring its service back or exempt kube-system from it. If neither can be done, "
        "this prints how to set it aside: ",
        on_cluster("audit"),
    ),
    # Old servers log the bare error. Only the webhook's name then shows that it is about Secrets.
    ('failed calling webhook "{secrets_webhook}"', 'admission webhook "{secrets_webhook}" denied'),
    reasons=('failed calling webhook "{name}"', 'admission webhook "{name}" denied'),
    openings=(*CREATING, VERIFYING[0], "Sending HTTP ... 403 response"),
    refuses=True,
)
CACHE_RACE = Cause(
    "secret-cache-race",
    "info",
    "The server tried to create a Secret that its cache did not show yet. That is harmless.",
    wordings=('secrets "{node}.node-password.{name}" already exists',),
    reasons=("already exists",),
)
CREATE_REFUSED = Cause(
    "secret-create-refused",
    "error",
    "A permission, quota or policy keeps the node's Secret from being created.",
    "Delete no Secret while this lasts. Mend the permission, quota, policy or connection "
    "that the message names, then try again.",
    reasons=("is forbidden",),
    openings=(*CREATING, VERIFYING[0]),
    refuses=True,
)
NODE_DELETED = Cause(
    "node-deleted",
    "warning",
    "The Node was deleted from the cluster, or the agent's certificate is no longer accepted.",
    _drop_certificate,
    ('unable to verify node identity: ... "{node}" not found', "unable to verify node identity"),
)
DELETED_WITH_BOOTSTRAP_TOKEN = Cause(
    "node-deleted",
    "error",
    "The Node was deleted, and the agent has a bootstrap token. It keeps signing in with the "
    "kubelet's certificate for that Node, so it never joins. A restart alone does not help.",
    _drop_certificate,
)
TRANSIENT = Cause(
    "apiserver-transient",
    "warning",
    "A request to the API server failed, which says nothing about the password.",
    WAIT_FOR_API,
    reasons=(
        *("timed out", "deadline exceeded", "timeout", "connection refused", "connection reset"),
        *("etcdserver:", "unable to handle the request"),
    ),
    openings=(*CREATING, VERIFYING[0]),
)
EMPTY_PASSWORD = Cause(
    "empty-password",
    "error",
    "The node's password file is empty, as a power cut can leave it. The agent never refills it.",
    numbered(
        "Stop the agent's unit.",
        ("Restore the password, or make one if none was kept: ", on_node("ensure")),
        ("Start the agent. If it is now refused, run: ", on_node("doctor")),
    ),
    ("node password not set",),
    code_in_check="server-error",
)
EMPTY_NAME = Cause(
    "empty-name",
    "error",
    "The agent sent no node name.",
    "Give the machine a host name, or set node-name in the agent's configuration.",
    ("node name not set",),
    code_in_check="server-error",
)
NAME_MISMATCH = Cause(
    "name-mismatch",
    "error",
    "The node's certificate is for one name, and it now calls itself another.",
    numbered(
        "Put the certificate's name back: as the host name, or as node-name. Remove any "
        "hostname-override from kubelet-arg.",
        RESTART,
        HOLD_NAME,
    ),
    ("header node name does not match",),
)
BAD_TOKEN = Cause(
    "bad-token",
    "error",
    "The server does not accept the node's join token. The node password is not at fault.",
    f"{USE_AGENT_TOKEN}\nOnly a joining server needs server/token instead.",
    (
        "invalid username/password combination",
        "Sending HTTP ... 401 response ... not authorized",
        "Sending HTTP ... 403 response to {address}: forbidden",
    ),
)
SERVER_PASSWORD_FILE = Cause(
    "damaged-agent-files",
    "error",
    "The server could not read its own node password file.",
    "On that server, make /etc/rancher/node/password readable, and restart its unit. "
    "Do not delete the file.",
    ("unable to read node password file",),
    code_in_check="server-error",
)
STARTING = Cause(
    "apiserver-transient",
    "info",
    "The server put off requests while it started.",
    WAIT_FOR_API,
    ("runtime core not ready",),
    code_in_check="server-not-ready",
)
ETCD_NAME_TAKEN = Cause(
    "etcd-member",
    "error",
    "etcd already has a member with this server's name or address. Usually the server was rebuilt "
    "under its old name, and its old member is still there. The node password is not at fault.",
    _rejoin_etcd,
)
# For replies whose text is in no row, and which only their HTTP status explains.
BUSY = Cause(
    "apiserver-transient",
    "info",
    "The server is starting, or too busy to answer.",
    "Try again shortly.",
    code_in_check="server-not-ready",
)
UNEXPLAINED_REFUSAL = Cause(
    "rejected-cause-unknown",
    "error",
    "The server's reason is not one that nodepw-agent knows.",
    "Delete nothing yet. On a server, run: nodepw-agent doctor",
    refuses=True,
)
UNEXPECTED_REPLY = Cause(
    "server-error",
    "warning",
    "An RKE2 or K3s server does not answer like that.",
    "Check that `server` is the address of a supervisor, then read that server's log.",
)

# The first that fits a server's words decides.
SERVER_ERRORS = (
    LOCAL_MISMATCH,
    SERVER_MISMATCH,
    MISMATCH,
    CORRUPT_HASH,
    WEBHOOK,
    CACHE_RACE,
    CREATE_REFUSED,
    NODE_DELETED,  # Ahead of TRANSIENT's loose reasons, which could be part of a node's name.
    TRANSIENT,
    EMPTY_PASSWORD,
    EMPTY_NAME,
    NAME_MISMATCH,
    BAD_TOKEN,
    SERVER_PASSWORD_FILE,
    STARTING,
)
# The codes of the causes that a new Secret ends.
STALE_SECRET_CODES = (MISMATCH.code, CORRUPT_HASH.code)


# Finding the row


def cause_with_code(code: str) -> Cause | None:
    """For a refusal of which only the code that `check` gave was kept, as in a node's report."""
    rows = (MISMATCH, *SERVER_ERRORS, UNEXPLAINED_REFUSAL)
    return next((row for row in rows if code in (row.code, row.code_in_check)), None)


def cause_in(said: str) -> Cause | None:
    """For text that is known to be about a node password: a reply, or an event's whole message."""
    text = squeeze(said[:4096])
    # The name is left out, since a node may be called `timeout-test`.
    unnamed = re.sub(r"fornode[^:]+:", "", text)
    for cause in SERVER_ERRORS:
        if any(wording_pattern(each).search(text) for each in cause.wordings):
            return cause
        if any(wording_pattern(each).search(unnamed) for each in cause.reasons):
            return cause
    return None


def cause_in_reply(status: int, said: str) -> Cause:
    """For any reply of a supervisor but a 200."""
    if known := cause_in(said):
        return known
    # v1.22 answers a wrong token that comes with a kubelet's certificate with an empty 403.
    if status == 401 or (status == 403 and said.strip().lower() in ("", "forbidden")):
        return BAD_TOKEN
    return {403: UNEXPLAINED_REFUSAL, 429: BUSY, 503: BUSY}.get(status, UNEXPECTED_REPLY)


_FIELDS = {
    "...": r".{0,300}?",
    "{node}": r"(?P<node>[a-z0-9_.-]{1,253})",
    "{name}": r"(?P<name>[a-z0-9_.-]{1,253})",
    "{secrets_webhook}": r"(?:[\w.-]{1,99}\.)?secrets?(?![\w-])[\w.-]{0,99}",
    "{address}": r"[][0-9a-f.:]{3,60}",
    "{more}": r'(?!\.\.\.)(?:[^"]|"\w)',  # A quote at the very end only closes the message.
    "{start}": r'(?:\A|(?<=msg=")|(?<=\Aerror:))',
    "{ellipsis}": r"\.\.\.",
}
FIELD = re.compile(r"(\.\.\.|\{\w+\})")


def squeeze(text: str) -> str:
    """Without the case, blanks and backslashes that wrapping and quoting change."""
    return "".join(text.lower().split()).replace("\\", "").replace("'", '"')


@cache
def wording_pattern(wording: str) -> re.Pattern[str]:
    """It matches squeezed text. In a wording:

    ...       stands for a stretch of anything
    {node}    the name of the node that the message is about
    {name}    another name
    {more}    anything at all follows
    {secrets_webhook}  the name of a webhook that is plainly about Secrets
    {address}          a client's address and port
    {start}            the start of the message
    {ellipsis}         three dots, as themselves
    """
    pieces = FIELD.split(wording)
    return re.compile("".join(_FIELDS.get(each) or re.escape(squeeze(each)) for each in pieces))
