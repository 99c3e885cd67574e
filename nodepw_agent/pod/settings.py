"""The chart's `config` value, as a file beside the host's own configuration.

A new file is on trial for as long as a copy of the one before lies beside it. So a pod that is
killed leaves the next one what it needs to go back.
"""

import os
from collections.abc import Mapping, Sequence

import yaml

from nodepw_agent.config import CHART_FILE, config_files, keys_in, parse_settings
from nodepw_agent.findings import Finding, Problem
from nodepw_agent.host import files
from nodepw_agent.host.root import Root
from nodepw_agent.node.observe import setup_from
from nodepw_agent.pod.host import Printed
from nodepw_agent.pod.place import remove_with_directories

Config = Mapping[str, object]

_HEADER = b"# Written by the nodepw-agent chart, which will undo any change made here.\n"
_BEFORE = f"{os.path.dirname(CHART_FILE)}/.before-the-chart"  # Empty if there was no file.
_LIMIT = 1 << 24
_STORE_FAULTS = ("store-unavailable", "store-unwritable", "seal-failed")
_SEED_FAULTS = ("seed-unavailable", "seed-invalid")


def require_valid(root: Root, config: Config) -> None:
    _store_types(root, config)


def keys_set_on_host(root: Root) -> dict[str, str]:
    """The keys in the operator's own files, each with the last file that sets it."""
    own = (path for path in config_files(root) if path != CHART_FILE)
    return {key: path for path in own for key in keys_in(root, path)}


def file_content(config: Config) -> bytes:
    return _HEADER + _as_yaml(config) if config else b""


def is_in_force(root: Root, config: Config) -> bool:
    return (root.read(CHART_FILE, _LIMIT) or b"") == file_content(config)


def put_on_trial(root: Root, config: Config) -> None:
    files.make_directory(os.path.dirname(root.path(_BEFORE)))
    files.write_file(root.path(_BEFORE), root.read(CHART_FILE, _LIMIT) or b"")
    _write(root, file_content(config))


def accept(root: Root) -> None:
    remove_with_directories(root, _BEFORE)


def end_trial(root: Root) -> None:
    """Go back to the file from before, unless the new one was accepted."""
    if (before := root.read(_BEFORE, _LIMIT)) is not None:
        _write(root, before)
    accept(root)


def require_working(
    root: Root, config: Config, status: Printed, saving: Sequence[Finding] | None
) -> None:
    """`saving` is what the save under this configuration said, if there has been one.

    `keep-in-firmware` cannot fail: it uses whatever firmware does work.
    """
    named = _store_types(root, config)
    stores = [each for each in status.fields["stores"] if each["configured"]]
    states = {each["state"] for each in stores if each["type"] in named}
    has_failed = "unavailable" in states if saving is None else bool(states - {"ok"})
    faults = [*(_STORE_FAULTS if has_failed else ()), *(_SEED_FAULTS if "seed" in config else ())]
    for finding in (*(saving or ()), *status.findings):
        if finding.code in faults and finding.severity != "info":
            raise unworkable(finding.message)


def unworkable(cause: str) -> Problem:
    message = f"The chart's configuration does not work on this host. {cause}"
    fix = "Correct the values, or set that key for this host in its own config.yaml."
    return Problem("config-unworkable", message, fix)


def _store_types(root: Root, config: Config) -> set[str]:
    """Of the stores that it names. Raises if it is invalid."""
    setup = setup_from(root, parse_settings([("The chart's value `config`", _as_yaml(config))]))
    return {store.type for store in setup.stores} if "stores" in config else set()


def _write(root: Root, content: bytes) -> None:
    files.remove_temporaries(root.path(CHART_FILE))
    if content:
        files.write_file(root.path(CHART_FILE), content)
    else:
        files.remove_file(root.link_path(CHART_FILE))


def _as_yaml(config: Config) -> bytes:
    return yaml.safe_dump(dict(config), allow_unicode=True, width=1 << 20).encode()
