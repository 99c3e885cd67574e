"""What to say when the API server will not create a Secret."""

from typing import TYPE_CHECKING

from nodepw_agent import moved_names
from nodepw_agent.cluster.kubectl import KubectlFailed
from nodepw_agent.cluster.password_secrets import blocking_webhook
from nodepw_agent.findings import Finding, error
from nodepw_agent.supervisor.advice import MEND_POLICY, MEND_WEBHOOK


def cannot_create(failure: KubectlFailed) -> Finding:
    if webhook := blocking_webhook(failure.said):
        return error(
            "webhook-blocks-secret",
            f"The webhook {webhook} keeps node password Secrets from being created: "
            f"{failure.said}.",
            MEND_WEBHOOK,
        )
    return error(
        "secret-create-refused",
        f"A node password Secret cannot be created: {failure.said}.",
        MEND_POLICY,
    )


if not TYPE_CHECKING:
    __getattr__ = moved_names(__name__)
