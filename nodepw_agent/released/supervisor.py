"""Released names from the node's side of the cluster that the program itself no longer uses."""

from nodepw_agent.supervisor.server_errors import CORRUPT_HASH, VERIFYING, error_in

NOTHING_TO_DO = "Nothing to do."


def stop_and_repair(node: str) -> str:
    return (
        "stop the agent, and once the Node is not Ready run on a server: "
        f"nodepw-agent cluster repair {node} --yes"
    )


def blames_stored_hash(said: str) -> bool:
    """Takes the server's whole message, or its reason alone."""
    return CORRUPT_HASH in (error_in(said), error_in(f"{VERIFYING[0]} {said}"))
