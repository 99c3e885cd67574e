"""The decision, as tables. No disk is involved."""

import pytest

from nodepw_agent.agent.live import Live, LiveFile
from nodepw_agent.agent.profiles import PROFILES
from nodepw_agent.agent.settings import Agent
from nodepw_agent.agent.unit import Unit
from nodepw_agent.config import Settings, parse_settings
from nodepw_agent.findings import TRY_LATER, Problem, error
from nodepw_agent.identity import Identity, Record, Seal
from nodepw_agent.policy import events
from nodepw_agent.policy.facts import Facts, Setup, Waited
from nodepw_agent.policy.owner import gather_evidence
from nodepw_agent.policy.password import SeedAnswer, Start, decide
from nodepw_agent.policy.record import next_serial, targets
from nodepw_agent.stores.base import CONFIGURED, KEEP_IN_FIRMWARE, OTHER_FIRMWARE, Reading
from nodepw_agent.stores.directory import DirectoryStore
from nodepw_agent.stores.firmware import EfiStore, NvStore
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


def holding(record, store=DISK, role=CONFIGURED, **more):
    return Reading(store, "ok", record, **more).with_role(role)


def configured(text):
    return Setup(parse_settings([("config.yaml", text.encode())]), (DISK,))


def node(*readings, **fields):
    agent = Agent(Unit("rke2-agent.service"), PROFILES["rke2"], name_source="hostname")
    readings += () if any(each.store is DISK for each in readings) else (Reading(DISK, "empty"),)
    facts = Facts(Setup(Settings(), (DISK,)), agent, "w1", MACHINE_A, Live(), readings)
    return facts._replace(**fields)


def seeded(*readings, **fields):
    return node(*readings, seed_kind="provisioned", **fields)


def diskless(*readings, **fields):
    setup = Setup(Settings(), (DISK,), is_diskless=True)
    return node(*readings, seed_kind="auto-tpm", setup=setup, **fields)


def start(facts, seed=None, waited=AT_TIMEOUT):
    def ask(name):
        assert seed, "The seed was asked for nothing."
        return seed

    return decide(facts._replace(waited=waited), Start(ask, SPARE))


def described(outcome):
    """The outcome, the name, the password if there is one, and the notes."""
    notes = (*outcome.notes, *(outcome.naming.notes if outcome.record else ()))
    password = [outcome.record.password] if outcome.record else []
    words = [type(outcome).__name__, outcome.naming.chosen, *password]
    return " ".join([*words, *(note.code for note in notes)])


AWAY = Reading(DISK, "unavailable")
ASKED_EFI, UNASKED_EFI = holding(OWN, EFI, KEEP_IN_FIRMWARE), holding(OWN, EFI, OTHER_FIRMWARE)
DEAD_TPM = Reading(TPM, "unavailable").with_role(OTHER_FIRMWARE)
NO_TOOLS = DEAD_TPM._replace(is_hopeless=True)
USELESS_TPM = Reading(TPM, "empty", cause="it has a password").with_role(KEEP_IN_FIRMWARE)
NO_MOUNT = error("not-mounted", "", "")
COPIED_SEED = holding(THEIRS._replace(password="derived"))
ALWAYS, FLEET = configured("name: always"), configured("seed: {type: file, scope: fleet}")
IN_PROD = OWN._replace(name="w1.prod")
TABLE = {
    "a password": (node(live=live("live")), None, "Keep w1 live"),
    "whatever else is wrong": (node(AWAY, live=live("live"), setup=INVALID), None, "Keep w1 live"),
    "another stored": (node(holding(OWN), live=live("x")), None, "Keep w1 x password-changed"),
    "a record": (seeded(holding(OWN)), None, "Restore w1 stored"),
    "one of two": (node(AWAY, holding(OWN)), None, "Restore w1 stored"),
    "a record and a typo": (node(holding(OWN), setup=INVALID), None, "Restore w1 stored"),
    "set aside": (node(holding(THEIRS, own_aside=OWN)), None, "Restore w1 stored"),
    "nothing": (node(), None, "Generate w1 random"),
    "another machine's": (node(holding(THEIRS)), None, "Generate w1 random name-foreign"),
    "had joined": (node(certified_name="w1"), None, "Generate w1 random password-lost"),
    "a typo": (node(setup=INVALID), None, "Refuse w1 config-invalid"),
    "a late store": (node(AWAY), None, "Wait w1 unavailable"),
    "a late mount": (node(missing_mount=NO_MOUNT), None, "Wait w1 not-mounted"),
    "it beats old firmware": (
        node(UNASKED_EFI, missing_mount=NO_MOUNT),
        None,
        "Wait w1 not-mounted",
    ),
    "a seed": (seeded(), SEED, "Derive w1 derived"),
    "a late seed": (seeded(), LATE, "Wait w1 seed-unavailable"),
    "a bad seed": (seeded(), BAD, "Refuse w1 seed-invalid"),
    "a chosen TPM": (node(seed_kind="tpm"), LATE, "Wait w1 seed-unavailable"),
    "a TPM beside a disk": (node(seed_kind="auto-tpm"), None, "Generate w1 random"),
    "a TPM and no disk": (diskless(), SEED, "Derive w1 derived"),
    "a TPM that cannot be written": (
        node(USELESS_TPM, seed_kind="auto-tpm", setup=configured("keep-in-firmware: true")),
        SEED,
        "Derive w1 derived",
    ),
    "a TPM whose password was another name's": (
        diskless(holding(OWN._replace(password="derived"), TPM, KEEP_IN_FIRMWARE), hostname="w9"),
        SEED,
        "Generate w9 random",
    ),
    "a hopeless TPM": (diskless(), HOPELESS, "Generate w1 random tpm-skipped"),
    "a provisional identity holds no name": (
        node(holding(OWN._replace(provisional=("password",))), hostname="w1.lan"),
        None,
        "Restore w1.lan stored",
    ),
    "until it has a certificate": (
        node(holding(OWN._replace(provisional=("password",))), hostname="", certified_name="w1"),
        None,
        "Restore w1 stored name-held",
    ),
    "nor does a refused one": (
        node(holding(OWN._replace(refused=True)), hostname="w1.lan"),
        None,
        "Restore w1.lan stored",
    ),
    "no tools to read it": (node(NO_TOOLS), None, "Generate w1 random passed-over"),
    "firmware": (node(UNASKED_EFI), None, "Restore w1 stored"),
    "firmware beats the TPM": (node(UNASKED_EFI, seed_kind="tpm"), None, "Restore w1 stored"),
    "a seed beats it": (seeded(UNASKED_EFI), SEED, "Derive w1 derived"),
    "but not if asked for": (seeded(ASKED_EFI), None, "Restore w1 stored"),
    "unless it has another name": (seeded(ASKED_EFI, hostname="w9"), SEED, "Derive w9 derived"),
    "another name, and no seed": (node(ASKED_EFI, hostname="w9"), None, "Generate w9 random"),
    "a copy of firmware": (
        node(holding(THEIRS, EFI, OTHER_FIRMWARE)),
        None,
        "Generate w1 random name-foreign",
    ),
    "a seed needs no TPM": (seeded(DEAD_TPM), SEED, "Derive w1 derived"),
    "a copied seed": (seeded(COPIED_SEED), SEED, "Generate w1 random name-foreign"),
    "a fleet key is no copy": (
        seeded(COPIED_SEED, setup=FLEET),
        SEED,
        "Derive w1 derived name-foreign",
    ),
    "the disk holds its name": (
        node(holding(OWN), hostname="localhost"),
        None,
        "Restore w1 stored name-held",
    ),
    "but not a real new one": (node(holding(OWN), hostname="w2"), None, "Restore w2 stored"),
    "which is news if it had joined": (
        node(holding(OWN), hostname="w2", certified_name="w1"),
        None,
        "Restore w2 stored renamed",
    ),
    "firmware holds through a domain": (
        node(holding(IN_PROD, EFI, KEEP_IN_FIRMWARE), hostname="w1.staging"),
        None,
        "Restore w1.prod stored name-held",
    ),
    "only if asked for": (
        node(holding(IN_PROD, EFI, OTHER_FIRMWARE), hostname="w1.staging"),
        None,
        "Generate w1.staging random",
    ),
    "even with `always`": (
        node(UNASKED_EFI, hostname="db7", setup=ALWAYS),
        None,
        "Generate db7 random",
    ),
    "the disk's name beats the board's": (
        node(
            holding(OWN),
            holding(Record("w7's", "", "w7", MACHINE_A, 9), EFI, KEEP_IN_FIRMWARE),
            hostname="",
        ),
        None,
        "Restore w1 stored name-held",
    ),
}


@pytest.mark.parametrize("waited", [AT_FIRST, AT_TIMEOUT])
@pytest.mark.parametrize("case", TABLE)
def test_what_the_next_start_does(case, waited):
    observation, seed, expected = TABLE[case]
    assert described(start(observation, seed, waited)) == expected


@pytest.mark.parametrize(
    ("observation", "seed", "waits_for", "then"),
    [
        (
            node(hostname="localhost"),
            None,
            "localhost name-awaited",
            "Generate localhost random name-placeholder",
        ),
        (
            seeded(ASKED_EFI, hostname="localhost"),
            None,
            "localhost name-awaited",
            "Restore w1 stored name-held",
        ),
        (
            diskless(),
            LATE,
            "w1 seed-unavailable",
            "Generate w1 random tpm-skipped",
        ),
        (node(DEAD_TPM), None, "w1 unavailable", "Generate w1 random passed-over"),
        (
            node(DEAD_TPM.with_role(KEEP_IN_FIRMWARE)),
            None,
            "w1 unavailable",
            "Generate w1 random passed-over",
        ),
    ],
)
def test_what_we_merely_found_is_waited_for_until_the_timeout(observation, seed, waits_for, then):
    assert described(start(observation, seed, AT_FIRST)) == f"BoundedWait {waits_for}"
    assert described(start(observation, seed)) == then


def test_a_record_that_a_seed_beats_becomes_an_earlier_one():
    assert start(seeded(UNASKED_EFI), SEED).record.earlier == (Identity("stored", "0a"),)


def test_a_record_of_another_name_is_kept_only_for_healing():
    earlier_life = OWN._replace(standby="next", renamed_from="w0", made_under="w1")
    record = start(node(holding(earlier_life, EFI, KEEP_IN_FIRMWARE), hostname="w9")).record
    assert (record.password, record.id, record.name) == ("random", "0c", "w9")
    assert [each.password for each in record.earlier] == ["stored", "next"]
    assert (record.standby, record.renamed_from, record.made_under) == ("", "", "w9")


def test_a_stopgap_goes_into_no_firmware_and_gives_way_to_the_real_one():
    without_tpm = node(
        DEAD_TPM.with_role(KEEP_IN_FIRMWARE), Reading(EFI, "empty").with_role(KEEP_IN_FIRMWARE)
    )
    stopgap = start(without_tpm).record
    assert [each.store for each in targets(without_tpm, stopgap)] == [DISK]
    later = start(node(holding(stopgap._replace(serial=99)), holding(OWN, TPM, KEEP_IN_FIRMWARE)))
    assert described(later) == "Restore w1 stored"
    assert not later.record.stopgap and later.record.earlier == (SPARE,)


def test_the_serial_outruns_whatever_late_firmware_may_hold():
    changed, now = OWN._replace(password="new"), 1_700_000_000
    assert next_serial(node(holding(OWN)), changed, now) == 2
    assert (
        next_serial(node(holding(OWN), DEAD_TPM.with_role(KEEP_IN_FIRMWARE)), changed, now) == now
    )
    assert next_serial(node(holding(OWN), DEAD_TPM.with_role(KEEP_IN_FIRMWARE)), OWN, now) == 1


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
    assert node(machine=here).owner_of(record) == owner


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
    assert gather_evidence(observation).owner == owner


HOST_SEALED = holding(OWN, seal=Seal("systemd-creds", uses_host_key=True))


@pytest.mark.parametrize(
    ("reading", "remains", "expected"),
    [
        (holding(OWN), events.Remains([], password_file=True), "Keep w1 stored"),
        (holding(OWN), events.Remains(["/state"]), "Restore w1 stored"),
        (holding(OWN), events.Remains([]), "Generate w1 random"),
        (HOST_SEALED, events.Remains(["/state"], host_key=True), "Restore w1 stored"),
        (HOST_SEALED, events.Remains(["/state"]), "Wait w1 unavailable"),
    ],
)
def test_what_a_start_after_an_event_does(reading, remains, expected):
    later = events.after(node(reading, live=live("stored")), remains)
    assert described(start(later)) == expected
