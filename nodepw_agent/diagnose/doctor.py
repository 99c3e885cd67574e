"""`doctor`: why a node is not joining, from its files and from logs. It asks no server."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nodepw_agent.diagnose.clues import read_clues
from nodepw_agent.diagnose.host_names import same_machine
from nodepw_agent.diagnose.node import NodeState, examine_node
from nodepw_agent.diagnose.recovery import mark_accepted
from nodepw_agent.diagnose.scan import Scanner
from nodepw_agent.diagnose.sources import file_chunks, journal_chunks
from nodepw_agent.diagnose.tally import Tallies
from nodepw_agent.diagnose.verdicts import SEVERITY_ORDER, Conclusion, summed_up, verdicts
from nodepw_agent.findings import Finding, Problem
from nodepw_agent.host.root import Root


class Diagnosis(NamedTuple):
    node: NodeState | None
    lines_read: dict[str, int]
    verdicts: list[Conclusion]  # One for each cause and node.
    findings: list[Finding]  # Each message ends with its evidence.
    # The same findings, each with its evidence apart, in the order to show them.
    explained: Sequence[tuple[Finding, Sequence[str]]] = ()


def diagnose(root: Root, unit: str | None, logs: Sequence[str]) -> Diagnosis:
    node = examine_node(root, unit)
    if not node and not logs:
        raise Problem(
            "no-node",
            f"There is no RKE2 or K3s node in {root.shown('/')}, and no log was named.",
            "Run it on the node, give its --unit, or name a log: nodepw-agent doctor FILE",
        )
    troubles: list[Finding] = []
    sources: dict[str, Iterator[bytes]] = {
        "standard input" if path == "-" else path: file_chunks(path, troubles) for path in logs
    }
    own_name = ""
    if node and node.unit and root.is_host and not logs:
        sources[f"the journal of {node.unit}"] = journal_chunks(node.unit, troubles)
        own_name = node.name

    tallies, lines_read = Tallies(), {}
    for number, (name, chunks) in enumerate(sources.items()):
        scanner = Scanner()
        tallies.add(number, read_clues(scanner.messages(chunks), own_name))
        tallies.note_ends(number, scanner.edge_stamps)
        lines_read[name] = scanner.lines
    # The node's files go last, so that no success in a log counts as later than what they show.
    tallies.add(len(sources), ((clue, 0, b"", 1) for clue in (node.clues if node else ())))

    failures = tallies.failures()
    if node and node.acceptance:
        mark_accepted(failures, node.acceptance)

    def root_of(name: str) -> Root | None:
        """A log may be about other nodes than the one in this root."""
        return None if node and node.name and name and not same_machine(name, node.name) else root

    found = verdicts(failures, list(sources), root_of)
    summed = summed_up(found, _as_json_command(root, unit, logs))
    others = dict.fromkeys([*troubles, *(node.findings if node else ())])
    explained = [(each.finding, each.evidence) for each in summed]
    explained += [(finding, []) for finding in others]
    explained.sort(key=lambda each: SEVERITY_ORDER.index(each[0].severity))
    findings = [
        finding._replace(message="\nevidence: ".join([finding.message, *evidence]))
        for finding, evidence in explained
    ]
    # The command for all the refused agents is what the reader came for, so the text ends in it.
    closing = [each.finding for each in summed if each.lets_many_in]
    explained.sort(key=lambda each: each[0] in closing)
    return Diagnosis(node, lines_read, found, findings, explained)


def _as_json_command(root: Root, unit: str | None, logs: Sequence[str]) -> str:
    """A pipe cannot be read twice, so FILE stands for it."""
    files = [os.path.abspath(path) if os.path.isfile(path) else "FILE" for path in logs]
    return root.command("doctor", *files, *(("--unit", unit) if unit else ()), "--json")
