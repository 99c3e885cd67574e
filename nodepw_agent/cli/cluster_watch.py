"""Starting `cluster repair --watch`."""

from contextlib import ExitStack
from typing import NoReturn

from nodepw_agent.cli.cluster_arguments import open_cluster, read_max_down
from nodepw_agent.cli.output import log
from nodepw_agent.cluster.api import ApiClient, is_in_pod
from nodepw_agent.cluster.choice import Choice
from nodepw_agent.cluster.kubectl import find_program
from nodepw_agent.cluster.watch import Watcher
from nodepw_agent.findings import usage


def run_watch(
    choice: Choice | None,
    max_down: str | None,
    yes: bool,
    context: str | None,
    kubeconfig: str | None,
) -> NoReturn:
    if not choice or not choice.down_for:
        raise usage("--watch needs a --down-for that is above zero.", "Add --down-for 10m.")
    if choice.orphans and choice.selector:
        raise usage(
            "A Secret with no Node has no labels, so --orphans would reach beyond --selector.",
            "Leave --orphans out. --watch takes the Secrets of the Nodes that it sees deleted.",
        )
    most = read_max_down(max_down)
    with ExitStack() as cleanup:
        cluster: ApiClient
        if is_in_pod() and (context, kubeconfig, find_program()) == (None, None, None):
            from nodepw_agent.cluster.service_account import ServiceAccount  # TLS costs 9 MiB.

            cluster = ServiceAccount()
        else:
            cluster = cleanup.enter_context(open_cluster(context, kubeconfig))
        verb = "Deleting" if yes else "Without --yes, only naming"
        log(f"{cluster}. {verb} these Secrets: {choice}. --max-down is {most}.")
        Watcher(cluster, choice, most, yes, log).run()
