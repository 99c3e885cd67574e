"""The chart's `config` value, as a file beside the host's own configuration."""

from collections.abc import Mapping

import yaml

from nodepw_agent.boot.setup import setup_from
from nodepw_agent.config import CONFIG_FILE, config_files, parse_settings
from nodepw_agent.host import yamltree
from nodepw_agent.host.root import Root
from nodepw_agent.host.yaml_nodes import Mapping as YamlMapping
from nodepw_agent.host.yaml_nodes import Scalar

CHART_FILE = f"{CONFIG_FILE}.d/00-chart.yaml"
_HEADER = "# Written by the nodepw-agent chart, which will undo any change made here.\n"


def require_valid(root: Root, config: Mapping[str, object]) -> None:
    setup_from(root, parse_settings([("The chart's value `config`", _as_yaml(config))]))


def file_content(config: Mapping[str, object]) -> bytes | None:
    return _HEADER.encode() + _as_yaml(config) if config else None


def keys_set_on_host(root: Root) -> dict[str, str]:
    """The keys in the operator's own files, each with the last file that sets it."""
    keys = {}
    for path in config_files(root):
        if path == CHART_FILE:
            continue
        try:
            documents = list(yamltree.documents(root.read(path, yamltree.YAML_LIMIT) or b""))
        except (OSError, yamltree.YamlError):
            continue  # The trial run reports it, with the line and the next step.
        pairs = (pair for each in documents if isinstance(each, YamlMapping) for pair in each.pairs)
        keys.update({key.text: path for key, _ in pairs if isinstance(key, Scalar)})
    return keys


def _as_yaml(config: Mapping[str, object]) -> bytes:
    return yaml.safe_dump(dict(config), allow_unicode=True, width=1 << 20).encode()
