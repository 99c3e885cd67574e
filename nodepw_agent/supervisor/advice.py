"""Next steps that `check`, `cluster` and `doctor` give in the same words."""

MEND_WEBHOOK = (
    "Delete no Secret while this lasts: it could not be created again. Find the webhook with "
    "`kubectl get validatingwebhookconfigurations,mutatingwebhookconfigurations`, and bring its "
    "service back or exempt kube-system from it. Then run: nodepw-agent cluster audit"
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
    "2. Restore the password, or make one if none was kept: nodepw-agent ensure\n"
    "3. Start the agent. If it is now refused, run: nodepw-agent doctor"
)
RESTORE_NAME = (
    "1. Put the certificate's name back: as the host name, or as node-name. Remove any "
    "hostname-override from kubelet-arg.\n"
    "2. Restart the agent's unit, or the kubelet.\n"
    "3. Hold the name from now on: nodepw-agent install"
)

_RULE_OUT_DUPLICATE = (
    "Make sure that no other machine uses the name; if one does, rename this one instead."
)
_TRY_OTHERS = "On the node, try the passwords that it had before: nodepw-agent check --heal"


def drop_stale_secret(repair_command: str) -> str:
    # A running agent, or a second machine of that name, registers as soon as the Secret is gone.
    return _steps(
        _RULE_OUT_DUPLICATE,
        _TRY_OTHERS,
        "If it is still refused, stop the agent's unit there with systemctl stop.",
        f"Once the Node is not Ready, delete its Secret: {repair_command}",
        "Start the agent again, and keep its password from now on: nodepw-agent install",
    )


def replace_secret(node: str, *, try_healing: bool = False) -> str:
    """Needs a shell on the node, but stops nothing, so it also suits a cluster's only server."""
    return _steps(
        _RULE_OUT_DUPLICATE,
        *([_TRY_OTHERS] if try_healing else []),
        f"{'If it is still refused,' if try_healing else 'On the node,'} print its password's "
        "hash: nodepw-agent hash",
        "Where kubectl works, put that in the Secret: "
        f"nodepw-agent cluster repair {node} --hash 'HASH' --yes",
        "On the node, confirm it: nodepw-agent check",
    )


def _steps(*steps: str) -> str:
    return "\n".join(f"{number}. {step}" for number, step in enumerate(steps, 1))
