"""The chart's `config` value, as a file beside the host's own configuration."""

from collections.abc import Mapping

import yaml

from nodepw_agent.boot.setup import setup_from
from nodepw_agent.config import CHART_FILE, config_files, keys_in, parse_settings
from nodepw_agent.host.root import Root

_HEADER = "# Written by the nodepw-agent chart, which will undo any change made here.\n"


def require_valid(root: Root, config: Mapping[str, object]) -> None:
    setup_from(root, parse_settings([("The chart's value `config`", _as_yaml(config))]))


def file_content(config: Mapping[str, object]) -> bytes | None:
    return _HEADER.encode() + _as_yaml(config) if config else None


def keys_set_on_host(root: Root) -> dict[str, str]:
    """The keys in the operator's own files, each with the last file that sets it."""
    own = (path for path in config_files(root) if path != CHART_FILE)
    return {key: path for path in own for key in keys_in(root, path)}


def _as_yaml(config: Mapping[str, object]) -> bytes:
    return yaml.safe_dump(dict(config), allow_unicode=True, width=1 << 20).encode()
