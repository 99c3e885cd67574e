"""The decision, as tables. No disk is involved."""

import pytest

from nodepw_agent.agent.live import Live, LiveFile
from nodepw_agent.agent.profiles import PROFILES
from nodepw_agent.agent.settings import Agent
from nodepw_agent.agent.unit import Unit
from nodepw_agent.config import Settings
from nodepw_agent.findings import TRY_LATER, Problem, error
from nodepw_agent.identity import Identity, Record, Seal
from nodepw_agent.policy import events
from nodepw_agent.policy.decision import AskSeed, SeedAnswer, Waited, decide
from nodepw_agent.policy.observation import Observation, Setup
from nodepw_agent.policy.ownership import owner_of, whose_disk
from nodepw_agent.policy.records import stored_record, with_fallbacks
from nodepw_agent.stores.base import Reading
from nodepw_agent.stores.directory import DirectoryStore
from nodepw_agent.stores.efi import EfiStore
from nodepw_agent.stores.tpm_nv import NvStore
from tests.support.node import MACHINE_A, MACHINE_A_SWAPPED, MACHINE_B

SWAPPED_PLACEHOLDER = "00020003-0004-0005-0006-000700080009"


class NoDisk:
    def shown(self, path):
        return path


DISK, TPM, EFI = DirectoryStore(NoDisk(), "/state"), NvStore(NoDisk(), 1), EfiStore(NoDisk())
OWN = Record("stored", "0a", "w1", MACHINE_A, 1)
THEIRS = Record("theirs", "0b", "w1", MACHINE_B, 1)
SPARE = Identity("random", "0c")
SEED = SeedAnswer(Identity("derived", "0d"))
LATE = SeedAnswer(failure=Problem("seed-unavailable", "", "", TRY_LATER))
HOPELESS = SeedAnswer(failure=Problem("tpm-skipped", "", "", TRY_LATER))
BAD = SeedAnswer(failure=Problem("seed-invalid", "", ""))
INVALID = Setup(Settings(), (DISK,), Problem("config-invalid", "", ""))
AT_FIRST, AT_TIMEOUT = Waited(False, False), Waited()


def live(password):
    return Live(LiveFile("password", password.encode()))


def holding(record, store=DISK, **more):
    return Reading(store, "ok", record, **more)


def found(store, state, record=None, **more):
    return (Reading(store, state, record, retired=True, found=True, **more),)


def node(*readings, **fields):
    agent = Agent(Unit("rke2-agent.service"), PROFILES["rke2"], name_source="hostname")
    readings = readings or (Reading(DISK, "empty"),)
    seen = Observation(Setup(Settings(), (DISK,)), agent, "w1", MACHINE_A, Live(), readings)
    return with_fallbacks(seen._replace(**fields))


def described(outcome):
    if isinstance(outcome, AskSeed):
        return f"ask for {outcome.base_name}"
    if reason := getattr(outcome, "reason", None):
        bounded = " until timeout" * getattr(outcome, "is_bounded", False)
        return f"{type(outcome).__name__} {reason.code}{bounded}"
    codes = (finding.code for finding in outcome.plan.findings)
    return " ".join([type(outcome).__name__, outcome.plan.record.password, *codes])


AWAY = Reading(DISK, "unavailable")
IN_EFI, DEAD_TPM = found(EFI, "ok", OWN), found(TPM, "unavailable")
TABLE = {
    "a password": (node(live=live("live")), None, "Keep live"),
    "whatever else is wrong": (node(AWAY, live=live("live"), setup=INVALID), None, "Keep live"),
    "another stored": (node(holding(OWN), live=live("live")), None, "Keep live password-changed"),
    "a record": (node(holding(OWN), seed_kind="provisioned"), None, "Restore stored"),
    "one of two": (node(AWAY, holding(OWN)), None, "Restore stored"),
    "a record and a typo": (node(holding(OWN), setup=INVALID), None, "Restore stored"),
    "set aside": (node(holding(THEIRS, own_aside=OWN)), None, "Restore stored"),
    "nothing": (node(), None, "Generate random"),
    "another machine's": (node(holding(THEIRS)), None, "Generate random"),
    "had joined": (node(certified_name="w1"), None, "Generate random password-lost"),
    "a typo": (node(setup=INVALID), None, "Refuse config-invalid"),
    "a late store": (node(AWAY), None, "Wait store-unavailable"),
    "a late mount": (node(missing_mount=error("not-mounted", "", "")), None, "Wait not-mounted"),
    "a seed": (node(seed_kind="provisioned"), None, "ask for w1"),
    "its answer": (node(seed_kind="provisioned"), SEED, "Derive derived"),
    "a late seed": (node(seed_kind="provisioned"), LATE, "Wait seed-unavailable"),
    "a bad seed": (node(seed_kind="provisioned"), BAD, "Refuse seed-invalid"),
    "a chosen TPM": (node(seed_kind="tpm"), LATE, "Wait seed-unavailable"),
    "a hopeless TPM": (node(seed_kind="found-tpm"), HOPELESS, "Generate random tpm-skipped"),
    "firmware": (node(fallbacks=IN_EFI), None, "Restore stored"),
    "firmware beats the TPM": (node(fallbacks=IN_EFI, seed_kind="tpm"), None, "Restore stored"),
    "a seed beats it": (node(fallbacks=IN_EFI, seed_kind="provisioned"), SEED, "Derive derived"),
    "but not if configured": (
        node(holding(OWN, EFI, found=True), seed_kind="provisioned"),
        None,
        "Restore stored",
    ),
    "a copy of firmware": (node(fallbacks=found(EFI, "ok", THEIRS)), None, "Generate random"),
    "a seed needs no TPM": (
        node(fallbacks=DEAD_TPM, seed_kind="provisioned"),
        SEED,
        "Derive derived",
    ),
    "a copied seed": (
        node(holding(THEIRS._replace(password="derived")), seed_kind="provisioned"),
        SEED,
        "Generate random",
    ),
}


@pytest.mark.parametrize("waited", [AT_FIRST, AT_TIMEOUT])
@pytest.mark.parametrize("case", TABLE)
def test_what_the_next_start_does(case, waited):
    observation, seed, expected = TABLE[case]
    assert described(decide(observation, seed, SPARE, waited)) == expected


@pytest.mark.parametrize(
    ("observation", "seed", "waits_for", "then"),
    [
        (node(hostname="localhost"), None, "name-placeholder", ""),
        (node(seed_kind="found-tpm"), LATE, "seed-unavailable", " tpm-skipped"),
        (node(fallbacks=DEAD_TPM), None, "tpm-skipped", " tpm-skipped"),
        (node(Reading(TPM, "unavailable", found=True)), None, "tpm-skipped", " tpm-skipped"),
        (
            node(fallbacks=found(EFI, "unavailable")),
            None,
            "store-unavailable",
            " store-unavailable",
        ),
    ],
)
def test_what_we_merely_found_is_waited_for_until_the_timeout(observation, seed, waits_for, then):
    at_first, at_timeout = (decide(observation, seed, SPARE, w) for w in (AT_FIRST, AT_TIMEOUT))
    assert described(at_first) == f"Wait {waits_for} until timeout"
    assert described(at_timeout) == f"Generate random{then}"


def test_a_record_that_a_seed_beats_becomes_an_earlier_one():
    outcome = decide(node(fallbacks=IN_EFI, seed_kind="provisioned"), SEED, SPARE, AT_FIRST)
    assert outcome.plan.record.earlier == (Identity("stored", "0a"),)


@pytest.mark.parametrize(
    ("here", "record", "owner"),
    [
        (MACHINE_A, OWN, "ours"),
        (MACHINE_A_SWAPPED, OWN, "ours"),
        (MACHINE_B, OWN, "theirs"),
        ("", OWN, "unknown"),
        (SWAPPED_PLACEHOLDER, OWN, "unknown"),
        (SWAPPED_PLACEHOLDER, OWN._replace(machine=SWAPPED_PLACEHOLDER), "unknown"),
        (MACHINE_A, OWN._replace(machine=SWAPPED_PLACEHOLDER), "theirs"),
        (MACHINE_A, OWN._replace(machine="", origin="host-without-id"), "theirs"),
        (MACHINE_A, OWN._replace(machine="", origin="import", name="other"), "unknown"),
        (MACHINE_A, OWN._replace(machine=""), "unknown"),
        (MACHINE_A, OWN._replace(machine="", name="template"), "theirs"),
    ],
)
def test_whose_record_it_is(here, record, owner):
    assert owner_of(node(machine=here), record) == owner


@pytest.mark.parametrize(
    ("observation", "owner"),
    [
        (node(), "ours"),
        (node(holding(OWN), holding(THEIRS)), "ours"),
        (node(holding(THEIRS)), "theirs"),
        (node(AWAY), "unknown"),
        (node(Reading(DISK, "damaged")), "unknown"),
        (node(clone_could_hide=True), "unknown"),
        (node(seed_kind="provisioned"), "unknown"),
    ],
)
def test_whose_disk_it_is(observation, owner):
    assert whose_disk(observation, stored_record(observation)) == owner


HOST_SEALED = holding(OWN, seal=Seal("systemd-creds", uses_host_key=True))


@pytest.mark.parametrize(
    ("reading", "remains", "expected"),
    [
        (holding(OWN), events.Remains([], password_file=True), "Keep stored"),
        (holding(OWN), events.Remains(["/state"]), "Restore stored"),
        (holding(OWN), events.Remains([]), "Generate random"),
        (HOST_SEALED, events.Remains(["/state"], host_key=True), "Restore stored"),
        (HOST_SEALED, events.Remains(["/state"]), "Wait store-unavailable"),
    ],
)
def test_what_a_start_after_an_event_does(reading, remains, expected):
    later = events.after(node(reading, live=live("stored")), remains)
    assert described(decide(later, None, SPARE, AT_TIMEOUT)) == expected
