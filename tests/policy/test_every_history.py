"""Every history of a few steps, under each kind of configuration, against a model server.

NODEPW_HISTORY_STEPS sets their length. With `-s`, each test prints how many states it reached.
"""

import gc
import os
from functools import cache

import pytest

from nodepw_agent.node import rotate as rotation
from nodepw_agent.node.node import Node
from nodepw_agent.policy import events
from nodepw_agent.policy.outcome import Wait
from nodepw_agent.policy.password import current_plan
from tests.policy.world import NO_NAME, Disk, Kind, Machine, World

STEPS = int(os.environ.get("NODEPW_HISTORY_STEPS", "3"))
FIRMWARE, BOTH = "keep-in-firmware: true\n", ("tpm", "efi")
FLEET = "seed: {type: file, scope: fleet}\n"
KINDS = {
    "no settings, no firmware": Kind(),
    "no settings": Kind("", "auto-tpm", BOTH),
    "no settings, an id": Kind("", "auto-tpm", BOTH, with_id=True),
    "no settings, diskless, UEFI": Kind("", "none", ("efi",), diskless=True),
    "no settings, diskless, TPM": Kind("", "auto-tpm", BOTH, diskless=True),
    "no settings, diskless, an id": Kind("", "auto-tpm", BOTH, diskless=True, with_id=True),
    "firmware in the first image, an id": Kind("", "none", ("efi",), with_id=True, first=FIRMWARE),
    "firmware": Kind(FIRMWARE, "auto-tpm", BOTH),
    "firmware, name always": Kind(FIRMWARE + "name: always", "none", ("efi",)),
    "firmware, name never": Kind(FIRMWARE + "name: never", "none", ("efi",)),
    "firmware and a seed": Kind(FIRMWARE, "node", BOTH),
    "firmware and a fleet key": Kind(FIRMWARE + FLEET, "fleet", BOTH),
    "a seed, diskless": Kind("", "node", BOTH, diskless=True),
    "firmware and an id": Kind(FIRMWARE, "auto-tpm", BOTH, with_id=True),
}


def boot(kind, world, index, trouble=""):
    """`trouble` is "late name", "no name" or "silent TPM". None for a history that is a limit."""
    disk = world.boards[index].disk
    world = world.with_board(index, disk=disk.emptied() if kind.diskless else disk, node="")
    after, outcome, facts = run_hook(kind, world.alone(index), index, trouble)
    if isinstance(outcome, Wait):
        return world
    machine = Machine(kind, world.joined_by(after, index), index, trouble == "silent TPM")
    return join(machine, outcome, facts, trouble)


@cache  # The hook sees one machine alone, so most starts recur in many histories.
def run_hook(kind, world, index, trouble):
    machine = Machine(kind, world, index, trouble == "silent TPM")
    disk, hostname = machine.disk, NO_NAME if trouble.endswith("name") else None
    facts = machine.observe(hostname, has_waited=False)
    if isinstance(outcome := machine.decide(facts), Wait):
        facts = machine.observe(hostname if trouble == "no name" else None)
        outcome = machine.decide(facts)
    if facts.is_routine and facts.certified_name:
        unread = machine.decide(facts._replace(certified_name=""))
        assert unread == outcome, "the hook may leave the certificate unread"
    if outcome.record is None:
        assert not disk.password and (kind.seed, trouble) == ("fleet", "no name"), "it starts"
        return world, outcome, facts
    assert facts.live.password in ("", outcome.record.password), "a usable password stays"
    assert facts.live.password == disk.password or not disk.certificate, "a joined one stays"
    before = known_passwords(machine, facts)
    machine.take(facts, outcome.record)
    assert before <= known_passwords(machine, machine.observe()), "no password is destroyed"
    check_second_start(machine, facts)
    return machine.left(), outcome, facts


def known_passwords(machine, facts):
    records = facts.own_records(list(facts.readings))
    records += [each for store in (machine.directory, *machine.firmware) for each in store.kept]
    return {each.password for record in records for each in record.identities()}


def check_second_start(machine, first):
    again = Machine(machine.kind, machine.left(), machine.index, machine.is_silent)
    facts = again.observe(first.hostname)
    again.take(facts, again.decide(facts).record)
    up_to_date = {each.store.type for each in first.writable}
    written = {store.type for store in again.firmware if store.writes}
    assert not written & up_to_date, "firmware is written only on change"


def join(machine, outcome, facts, trouble):
    kind, index, world = machine.kind, machine.index, machine.world
    name = kind.agent.full_name(outcome.naming.chosen, outcome.node_id)
    if outcome.naming.chosen == NO_NAME:  # All such hosts are one Node with a stock agent too.
        return world
    if holds_name_of_moved_disk(world.boards[1 - index].disk, name, facts, outcome):
        assert not kind.is_default, "under default settings there is no exception"
        return None
    if not world.accepts(name, machine.disk.password):
        heal(machine, name, outcome.naming.chosen, facts.hostname)
    if not world.accepts(name, machine.disk.password):
        stock_name = kind.agent.full_name(facts.hostname, facts.live.id or "new")
        is_stock_in = facts.hostname != NO_NAME and world.accepts(stock_name, facts.live.password)
        assert not is_stock_in, "it is refused, and a stock agent is not"
        return learn(kind, machine.left(), index, trouble, name)
    assert name != world.boards[1 - index].node, "two machines are one Node"
    machine.disk = machine.disk._replace(certificate=name)
    world = learn(kind, machine.left(), index, trouble)
    world = world.with_secret(name, machine.disk.password).with_board(index, node=name)
    return world if trouble else world.with_board(index, home=name)


def learn(kind, world, index, trouble, refused_as=""):
    """What the healing unit saves once the server has answered."""
    return world.joined_by(run_unit(kind, world.alone(index), index, trouble, refused_as), index)


@cache
def run_unit(kind, world, index, trouble, refused_as):
    machine = Machine(kind, world, index, trouble == "silent TPM")
    facts = machine.observe(NO_NAME if trouble == "no name" else None)
    facts = facts._replace(refused_name=refused_as)
    machine.take(facts, current_plan(facts).record)
    return machine.left()


def holds_name_of_moved_disk(other_disk, name, facts, outcome):
    """The limit in docs/limits.md: a board cannot know that its old disk runs in another."""
    is_blank = not facts.live.password and not facts.readings[0].record
    has_moved = other_disk and other_disk.certificate == name
    return is_blank and has_moved and outcome.naming.chosen != outcome.naming.present


def heal(machine, name, base_name, hostname):
    facts = machine.observe(hostname)
    record = current_plan(facts).record

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rotation, "read_machine", lambda *_, **__: facts.machine)
        node = Node(None, facts)
        node.ask_seed = lambda name, *_: machine.ask_seed(name)._replace(failure=None)
        candidates, _ = rotation.known_passwords(node, record, base_name)
    for candidate in candidates:
        if machine.world.accepts(name, candidate.password):
            machine.take(facts, record.switched_to(candidate.password, record.id))


def foretold(kind, world, index, is_reimage):
    """The node's naming, if `status` would say that it survives as what the server accepted."""
    now = survivor(kind, world.alone(index), index, is_reimage)
    name = now and kind.agent.full_name(now.naming.chosen, now.node_id)
    return now.naming if name == world.boards[index].node else None


@cache
def survivor(kind, world, index, is_reimage):
    machine = Machine(kind, world, index)
    facts, keeps_disk = machine.observe(), not (is_reimage or kind.diskless)
    remains = events.Remains([*kind.firmware, *["dir"] * keeps_disk], keeps_disk, keeps_disk)
    later = (events.after_reimage if is_reimage else events.after)(facts, remains)
    now = machine.decide(facts)
    machine.made += 1
    is_same = events.is_same_node(facts, now, machine.decide(later))
    return now if is_same and events.has_standby(now.record, later, "") else None


def reboot(kind, world, index, trouble):
    board = world.boards[index]
    later = boot(kind, world, index, trouble)
    promise = foretold(kind, world, index, is_reimage=False)
    if later and promise and (not trouble or (trouble == "late name" and promise.to_pin)):
        assert later.boards[index].node == board.node, '"reboot: yes" comes true'
    if later and not trouble and board.home and kind.keeps_in_firmware:
        assert later.boards[index].node == board.home, "it goes back to what it was"
    return later


def reimage(kind, world, index, name, trouble, is_first=False):
    board = world.boards[index]
    later = world.with_board(index, disk=Disk(name, name, is_first=is_first), home="")
    later = boot(kind, later if board.disk else later._replace(spare=None), index, trouble)
    is_same_image = board.disk and board.disk[:2] == (name, name)
    if (
        later
        and is_same_image
        and trouble in ("", "late name")
        and foretold(kind, world, index, True)
    ):
        assert later.boards[index].node == board.node, '"re-image: yes" comes true'
    return later


def rename(kind, world, index, name):
    disk = world.boards[index].disk._replace(hostname=name)
    return boot(kind, world.with_board(index, disk=disk, home=""), index)


def move(kind, world, index, trouble):
    """The other board's disk, or else the spare one, takes the place of this board's."""
    disk = world.boards[1 - index].disk
    if disk:
        world = world._replace(spare=world.boards[index].disk or world.spare)
        world = world.with_board(1 - index, disk=None, node="", home="")
    else:
        disk, world = world.spare, world._replace(spare=world.boards[index].disk)
    return boot(kind, world.with_board(index, disk=disk, home=""), index, trouble)


def put_back(kind, world, index):
    disk, world = world.spare, world._replace(spare=None)
    return boot(kind, world.with_board(index, disk=disk, home=""), index)


def clone(kind, world, index, name, trouble):
    disk = world.boards[1 - index].disk._replace(hostname=name, id="")
    return boot(
        kind, world._replace(spare=None).with_board(index, disk=disk, home=""), index, trouble
    )


def from_template(kind, world, index, name, clones_name):
    """An image is booted once with no server to answer, and then cloned to the other board."""
    world = world._replace(spare=None).with_board(index, disk=Disk(name, name), node="", home="")
    after, outcome, _ = run_hook(kind, world.alone(index), index, "")
    if outcome.action == "restored":  # The board has been that node, so this is no new image.
        return None
    world = world.joined_by(after, index)
    disk = world.boards[index].disk._replace(hostname=clones_name)
    world = boot(kind, world.with_board(1 - index, disk=disk, home=""), 1 - index)
    world = world and boot(kind, world, index)
    if world and kind.seed in ("none", "auto-tpm"):  # Nodes that share a seed share a password.
        clone = world.boards[1 - index].disk
        assert clone.password != disk.password, "a clone does not keep its template's password"
        assert clone.id != disk.id, "a clone does not keep its template's id"
    return world


def sell(kind, world, index, name):
    """The board is re-imaged for another cluster, and is no more part of this history."""
    world = world.with_board(index, disk=Disk(name, "another cluster's"))
    outcome = run_hook(kind, world.alone(index), index, "")[1]
    known = dict(world.secrets).values()
    assert outcome.record.password not in known, "the next owner is given no password of ours"


def rotate(kind, world, index):
    """The standby is staged and the Secret replaced. The node has yet to heal."""
    machine = Machine(kind, world, index)
    facts, standby = machine.observe(), f"random-{world.made + 1}"
    machine.take(facts, current_plan(facts).record._replace(standby=standby))
    return machine.left().with_secret(world.boards[index].node, standby)


def steps(kind, world, names):
    troubles = ("", "late name", "no name", *["silent TPM"] * ("tpm" in kind.firmware))
    for index, board in enumerate(world.boards):
        other = world.boards[1 - index]
        # An operator who gives two running machines one name has made them one Node.
        taken = (other.disk.hostname, other.node, other.home) if other.disk else ()
        free = [name for name in names if name not in taken]
        yield from ((reimage, index, name, trouble) for name in free for trouble in troubles)
        if kind.settings.name != "always":  # With that, the next image asks for the old name.
            yield (sell, index, "other-7")
        if kind.is_default and not kind.diskless:
            yield (sell, index, names[index])
        if not kind.diskless:
            clones_name = names[index if kind.agent.with_node_id else 1 - index]
            yield (from_template, index, names[index], clones_name)
        if other.disk:
            yield from ((move, index, trouble) for trouble in troubles[:2])
            yield from ((clone, index, name, trouble) for name in free for trouble in troubles[:2])
        if world.spare and not board.disk and world.spare.hostname in free:
            yield (put_back, index)
        if board.disk:
            yield from ((reboot, index, trouble) for trouble in troubles)
            yield from ((rename, index, name) for name in free if name != board.disk.hostname)
        is_settled = board.node and board.node == board.home and not board.disk.record.standby
        if is_settled and (kind.keeps_in_firmware or not kind.diskless):
            yield (rotate, index)


def explore(kind, names):
    world = World()
    for index in (0, 1):
        is_first = kind.first_settings != kind.settings
        world = reimage(kind, world, index, names[index], "", is_first)
    histories = {world: ()}
    newest = [world]
    for _ in range(STEPS):
        frontier, newest = newest, []
        for world in frontier:
            for event, *arguments in steps(kind, world, names):
                history = (*histories[world], (event.__name__, *arguments))
                try:
                    later = event(kind, world, *arguments)
                except AssertionError as broken:
                    yield str(broken).partition("\n")[0], history
                    continue
                if later and histories.setdefault(later, history) is history:
                    newest.append(later)
    print(f"{len(histories)} states")
    run_hook.cache_clear()
    run_unit.cache_clear()
    survivor.cache_clear()


@pytest.mark.parametrize(
    ("kind", "third_name"),
    [*((kind, "w1.lan") for kind in KINDS), ("firmware", "w3"), ("firmware and a seed", "w3")],
)
def test_no_history_breaks_a_principle(kind, third_name, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1000)
    gc.disable()  # Looking for cycles among so many states would take a third of the time.
    try:
        assert next(explore(KINDS[kind], ("w1", "w2", third_name)), None) is None
    finally:
        gc.enable()
