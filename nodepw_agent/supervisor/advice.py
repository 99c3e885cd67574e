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
NOTHING_TO_DO = "Nothing to do."


def drop_stale_secret(repair_command: str) -> str:
    # A running agent, or its twin, would register again the moment that the Secret is gone.
    return (
        "1. Make sure that no other machine uses the name; if one does, rename this one instead.\n"
        "2. On the node, try the passwords that it had before: nodepw-agent check --heal\n"
        "3. If it is still refused, stop the agent's unit there with systemctl stop.\n"
        f"4. Once the Node is not Ready, delete its Secret: {repair_command}\n"
        "5. Start the agent again, and keep its password from now on: nodepw-agent install"
    )


def stop_and_repair(node: str) -> str:
    return (
        "stop the agent, and once the Node is not Ready run on a server: "
        f"nodepw-agent cluster repair {node} --yes"
    )
