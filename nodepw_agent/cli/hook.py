"""`ensure`, without the command-line library."""

from nodepw_agent.agent.unit import aim_at
from nodepw_agent.cli.output import Report, conclude, log
from nodepw_agent.host.root import Root
from nodepw_agent.node.ensure import ensure

_SUMMARIES = {
    "unchanged": "The identity of {} is unchanged.",
    "adopted": "Adopted the existing identity of {}.",
    "restored": "Restored the identity of {}.",
    "derived": "Derived the identity of {} from its seed or TPM.",
    "generated": "Generated a new identity for {}.",
    "failed": "",
}


def parse(arguments: list[str]) -> tuple[str | None, str | None, bool] | None:
    """None for anything but a plain call; typer then gives the help or the complaint."""
    values: dict[str, str] = {}
    words = iter(arguments)
    for word in words:
        flag, equals, value = word.partition("=")
        if word == "--json":
            values[word] = ""
        elif flag in ("--root", "--unit") and (value := value if equals else next(words, "")):
            values[flag] = value
        else:
            return None
    return values.get("--root"), values.get("--unit"), "--json" in values


def run(root: str | None, unit: str | None, as_json: bool) -> int:
    def command() -> Report:
        action, name, findings, status, _ = ensure(Root(root), unit, log)
        text = _SUMMARIES[action].format(name or "this node")
        return Report(
            text, {"action": action, "node_name": name}, findings, status, outlasts_output=True
        )

    return conclude(command, as_json, {"action": "failed", "node_name": None}, aim_at(root, unit))
