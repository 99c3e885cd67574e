"""Next steps that `check`, `cluster` and `doctor` give in the same words.

A step that names a node, or a command to run on it, is a template for `fill`:
    {node}             the node's name
    {run[check]}       that command of ours, with the --root that this one was given
"""

from string import Formatter

from nodepw_agent.host.root import Root

MEND_WEBHOOK = (
    "Delete no Secret while this lasts: it could not be created again. Find the webhook with "
    "`kubectl get validatingwebhookconfigurations,mutatingwebhookconfigurations`, and bring its "
    "service back or exempt kube-system from it. If neither can be done, this prints how to set "
    "it aside: nodepw-agent cluster audit"
)
MEND_POLICY = (
    "Delete no Secret while this lasts. Mend the permission, quota, policy or connection "
    "that the message names, then try again."
)
WAIT_FOR_API = "It is retried by itself. If it goes on, look at the API server and etcd."
USE_AGENT_TOKEN = (
    "Give the node the agent token: server/agent-token in a server's data directory. "
    "token-file wins over token, and a bootstrap token expires. Then restart the agent's unit."
)
REFILL_PASSWORD = (
    "1. Stop the agent's unit.\n"
    "2. Restore the password, or make one if none was kept: {run[ensure]}\n"
    "3. Start the agent. If it is now refused, run: {run[doctor]}"
)
RESTORE_NAME = (
    "1. Put the certificate's name back: as the host name, or as node-name. Remove any "
    "hostname-override from kubelet-arg.\n"
    "2. Restart the agent's unit, or the kubelet.\n"
    "3. Hold the name from now on: {run[install]}"
)
NO_AGENT = (
    "If the agent was uninstalled, take out the hook and the report's timer too: "
    "{run[uninstall]}\nIf its unit has a name of its own, give that with --unit."
)

_RULE_OUT_DUPLICATE = (
    "Make sure that no other machine uses the name; if one does, rename this one instead."
)
_TRY_OTHERS = "On the node, try the passwords that it had before: {run[check --heal]}"


class _NodeCommands:
    def __init__(self, root: Root) -> None:
        self._root = root

    def __getitem__(self, words: str) -> str:
        return self._root.command(*words.split())


def fill(template: str, root: Root | None = None, node: str = "NODE", **words: str) -> str:
    """The words go into command lines as they are, so they must be valid names."""
    return template.format(run=_NodeCommands(root or Root()), node=node, **words)


def fields_in(template: str) -> set[str]:
    return {field for _, field, _, _ in Formatter().parse(template) if field}


def as_template(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def drop_secret(repair_command: str) -> str:
    """A template, as `repair_command` is."""
    # A running agent, or a second machine of that name, registers as soon as the Secret is gone.
    return _steps(
        _RULE_OUT_DUPLICATE,
        _TRY_OTHERS,
        "If it is still refused, stop the agent's unit there with systemctl stop.",
        f"Once the Node is not Ready, delete its Secret: {repair_command}",
        "Start the agent again, and keep its password from now on: {run[install]}",
    )


def replace_secret(*, try_healing: bool = False) -> str:
    """A template. It needs a shell on the node, but stops nothing, so it suits a lone server."""
    return _steps(
        _RULE_OUT_DUPLICATE,
        *([_TRY_OTHERS] if try_healing else []),
        f"{'If it is still refused,' if try_healing else 'On the node,'} print its password's "
        "hash: {run[hash]}",
        "Where kubectl works, put that in the Secret: "
        "nodepw-agent cluster repair {node} --hash 'HASH' --yes",
        "On the node, confirm it: {run[check]}",
    )


def _steps(*steps: str) -> str:
    return "\n".join(f"{number}. {step}" for number, step in enumerate(steps, 1))
