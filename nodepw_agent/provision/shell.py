"""What the node's shell runs: the commands of a cloud-config or Cluster API, and the boothook."""

import base64
import os
import re
import shlex

from nodepw_agent.agent.live import PASSWORD_FILE
from nodepw_agent.agent.unit import DROP_IN, LOCAL_UNITS
from nodepw_agent.config import CONFIG_DIRECTORY
from nodepw_agent.host.durability import BOOTHOOK_MARK
from nodepw_agent.provision import templates
from nodepw_agent.provision.bundle import Bundle
from nodepw_agent.provision.payload import Payload
from nodepw_agent.provision.units import REPORT_TIMER

GATE_NAME, GATE_FILE = "nodepw-agent-gate", "10-nodepw-agent-gate.conf"
RELOAD = "systemctl daemon-reload"
NOT_FETCHED = "nodepw-agent: the bundle was not fetched, or has the wrong hash"
BOOTHOOK_HEAD = """\
#cloud-boothook
#!/bin/sh
# Hooks nodepw-agent into the agent's unit, once for each instance."""
FETCH_SCRIPT = f"{CONFIG_DIRECTORY}/fetch-bundle.sh"
_FETCH_DROP_IN = f"""\
# The hook cannot give a new node its password without the bundle, so each start tries to fetch it.
[Service]
ExecStartPre=-/bin/sh -c 'PATH=/usr/local/bin:/usr/bin:/bin; \
while test -e {LOCAL_UNITS}/%n.d/{DROP_IN} -a -e {FETCH_SCRIPT} && \
! grep -qsa "[[:graph:]]" {PASSWORD_FILE} /var/lib/rancher/*/agent/node-password.txt && \
! timeout 600 sh {FETCH_SCRIPT} --if-missing; do {{after_failure}}; done'
"""
_END = "NODEPW_END"


def word(text: str) -> str:
    """Text for the shell; the empty quotes break up anything that a template would act on."""
    return shlex.quote(text).replace("%{", "%''{").replace("{", "{''").replace("$", "$''")


def fetch_command(bundle: Bundle, program: str, retries: int, on_failure: str) -> str:
    url, part = word(bundle.url.replace(" ", "%20")), word(f"{program}.part")
    curl = f"curl -fsSLg --retry {retries} --retry-connrefused -o {part} {url}"
    return _checked_install(bundle, program, f"({curl} || wget -q -O {part} {url})", on_failure)


def install_command(payload: Payload) -> str:
    """Saves a password that is there already, and completes what `payload.node_files` began."""
    install, units = f"{word(payload.program)} install", payload.chosen_units
    if not payload.bundle:
        start = f"systemctl start --no-block {REPORT_TIMER} && " if payload.report else ""
        unit = f" --unit {word(units[0])}" if len(units) == 1 else ""
        return f"{start}{install} --save-only{unit}"
    install += " --report" if payload.report else ""
    # Of several units, only the node can tell which one to report on.
    if not units or (payload.report and len(units) > 1):
        return install
    return " && ".join(f"{install} --unit {word(unit)}" for unit in units)


def fetch_retry_files(payload: Payload, units: list[str], *, waits: bool) -> dict[str, str]:
    """A script that fetches the bundle, and these units' drop-ins that run it before the hook.

    With `waits`, the agent's start lasts until the bundle is there, and so does not fail.
    """
    assert payload.bundle
    script = (
        f'test "$1" = --if-missing && test -x {word(payload.program)} && exit\n'
        f"{fetch_command(payload.bundle, payload.program, 2, 'false')} || exit\n"
        f'test -z "$1" || {{ {install_command(payload)}; }} || true\n'
    )
    drop_ins = (f"{LOCAL_UNITS}/{unit}.d/10-nodepw-agent-fetch.conf" for unit in units)
    drop_in = _FETCH_DROP_IN.format(after_failure="sleep 10" if waits else "break")
    return {FETCH_SCRIPT: script, **dict.fromkeys(drop_ins, drop_in)}


def boothook(payload: Payload) -> str:
    """cloud-init runs it before all other user data, and merges it with nothing."""
    lines = [
        BOOTHOOK_HEAD,
        f'grep -qsxF "id $INSTANCE_ID" {BOOTHOOK_MARK} && exit',
        "set -e",
        "umask 022",
        # The file has its mode before it has its text.
        'put() { install -D -m "$1" /dev/null "$2"; cat >"$2"; }',
        *_write_commands(payload.node_files),
        RELOAD,  # Before the download, so that no agent starts during it.
        *_bundle_commands(payload),
        # A later part may be a cloud-config of ours. Its gate is not needed, and must not close.
        f"cloud-init-per instance {GATE_NAME} true || true",
        f"{install_command(payload)} || true",
        "sync",
        f'echo "id $INSTANCE_ID" >{BOOTHOOK_MARK}',
    ]
    return "\n".join(lines) + "\n"


def _bundle_commands(payload: Payload) -> list[str]:
    if not (bundle := payload.bundle):
        return []
    if not bundle.url:
        unpack = f"base64 -d >{word(payload.program + '.part')} <<'{_END}'"
        command = _checked_install(bundle, payload.program, unpack, "true")
        return [command, base64.encodebytes(bundle.data).decode() + _END]
    # An enabled agent that waited would hold back the scripts that may set up the proxy or CA.
    drop_ins = fetch_retry_files(payload, payload.agents, waits=False)
    script = {FETCH_SCRIPT: drop_ins.pop(FETCH_SCRIPT)}
    return [
        *_write_commands(script),
        # This early, the network, its proxy or its CA may not be set up yet.
        f"if timeout 60 sh {FETCH_SCRIPT}; then rm {FETCH_SCRIPT}; else",
        "echo 'nodepw-agent: the download will be tried again when the agent starts' >&2",
        *_write_commands(drop_ins),
        RELOAD,
        "fi",
    ]


def _checked_install(bundle: Bundle, program: str, obtain: str, on_failure: str) -> str:
    part = word(f"{program}.part")
    steps = (
        f"mkdir -p {word(os.path.dirname(program))}",
        f"rm -f {part}",
        obtain,
        f'test "$({bundle.algorithm}sum <{part} | cut -c1-{len(bundle.digest)})" = {bundle.digest}',
        f"chmod 755 {part}",
        "sync",
        f"mv -f {part} {word(program)}",
    )
    complaint = f"echo '{NOT_FETCHED}' >&2"
    return f"{' && '.join(steps)} || (rm -f {part} || true; {complaint}; {on_failure})"


def file_mode(path: str) -> str:
    return "0644" if path.startswith(f"{LOCAL_UNITS}/") else "0600"


def _write_commands(files: dict[str, str]) -> list[str]:
    """A text that repeats is copied from its first file, since user data is short of room."""
    commands: list[str] = []
    first_paths: dict[str, str] = {}
    for path, text in files.items():
        put = f"put {file_mode(path)} {word(path)}"
        if (first := first_paths.setdefault(text, path)) != path:
            commands.append(f"{put} <{word(first)}")
        elif _is_plain(text):
            commands.append(f"{put} <<'{_END}'\n{text}{_END}")
        else:
            encoded = base64.encodebytes(text.encode()).decode()
            commands.append(f"base64 -d <<'{_END}' | {put}\n{encoded}{_END}")
    return commands


def _is_plain(text: str) -> bool:
    """Whether a here-document, a MIME part and a template would all leave it as it is."""
    is_risky = re.search(rf"^--|^{_END}$|[^\t\n -~]", text, re.MULTILINE)
    return text.endswith("\n") and not is_risky and not templates.would_be_expanded(text)
