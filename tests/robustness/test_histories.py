"""Random histories of two machines against a model server, checked for the six principles."""

import errno
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from nodepw_agent.findings import Problem
from nodepw_agent.host import durability, efi
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.identity import derive_identity
from nodepw_agent.node.ensure import ensure
from nodepw_agent.node.rotate import stage_standby
from nodepw_agent.node.status import assess
from nodepw_agent.server import check
from nodepw_agent.server.client import Answer
from tests.support.node import (
    AGENT_CONFIG,
    CERTIFICATE,
    CONFIG,
    EFI_DIRECTORY,
    MACHINE_A,
    MACHINE_B,
    NAME_FILE,
    PASSWORD,
    RECORDS,
    SEED,
    STORES,
    Node,
)
from tests.support.pki import kubelet_certificate

HOOK = (
    "/etc/systemd/system/rke2-agent.service.d/a.conf",
    "[Service]\nEnvironmentFile=-/run/nodepw-agent.d/%N/node.env\nExecStartPre=x ensure --unit %n",
)
machines = st.integers(0, 1)
names = st.sampled_from(["w1", "w2", "w3"])
stores = st.sampled_from([0, 1])


class ModelServer:
    def __init__(self):
        self.secrets, self.owners = {}, {}

    def readiness(self):
        return Answer(200, "")

    def probe(self, name, password):
        accepted = self.secrets.setdefault(name, password) == password
        return Answer(200, "") if accepted else Answer(403, "hash does not match")


def start_as_foretold(node, log):
    root = Root(str(node.root))
    foretold = assess(root, None).outlook.next_start
    result = ensure(root, None, log)
    assert foretold.action == result.action, "6: status predicts the start"
    assert foretold.can_start == bool(node.password), "6: status predicts the start"
    is_id_random = foretold.node_name is None and node.read(AGENT_CONFIG)
    assert foretold.node_name == result.node_name or is_id_random, "6: status predicts the name"
    return result


class World(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.top = Path(tempfile.mkdtemp(dir="/var/tmp"))
        self.server, self.nodes, self.said = ModelServer(), [], []
        self.secrets, self.intruders = set(), 0
        self.patches = [
            mock.patch.object(check, "Supervisor", lambda *_: self.server),
            # Time passes at once: whatever would be waited for does not come.
            mock.patch("nodepw_agent.node.ensure._NAME_SECONDS", 0),
            mock.patch.object(Deadline, "pause", lambda *_: False),
            mock.patch("os.fsync"),
        ]
        for patch in self.patches:
            patch.start()

    def teardown(self):
        for patch in self.patches:
            patch.stop()
        shutil.rmtree(self.top)


class Histories(World):
    @initialize(seeded=st.booleans(), policy=st.sampled_from(["auto", "always", "never"]))
    def provision(self, seeded, policy):
        node = Node(self.top / "a", "alder")
        self.nodes.append(node)
        node.write(*HOOK)
        node.configure(name=policy)
        node.seed, node.late, node.stem = bytes(32) if seeded else None, None, "a"
        if seeded:
            node.write(SEED, node.seed.hex())

    def pick(self, machine):
        return self.nodes[machine % len(self.nodes)]

    def on_disk(self, node):
        disk = b"".join(data for data, _ in node.disk().values())
        return {secret for secret in self.secrets if secret.encode() in disk}

    def own_copies(self, node):
        """The password in each store that has a sound record made on this machine."""
        machine, found = node.read("/sys/class/dmi/id/product_uuid"), {}
        for index, path in enumerate(RECORDS):
            if (node.read(path) or "").endswith("}") and node.record(path)["machine"] == machine:
                found[index] = node.record(path)["password"]
        return found

    def is_nameless_clone(self, node):
        """It has no name yet, and another machine's record that holds the seed's password."""
        own, derived = self.own_copies(node), derive_identity(node.seed or bytes(32), "").password
        texts = (node.read(path) or "" for index, path in enumerate(RECORDS) if index not in own)
        is_theirs = any(text.endswith("}") and derived in text for text in texts)
        return is_theirs and node.read("/proc/sys/kernel/hostname") == "localhost"

    @rule(machine=machines)
    def boot(self, machine):
        node = self.pick(machine)
        node.remove("/run")
        live, kept, copies, disk = (
            node.password,
            self.on_disk(node),
            self.own_copies(node),
            node.disk(),
        )
        reachable = [password for index, password in copies.items() if index != node.late]
        is_nameless_clone = self.is_nameless_clone(node)
        outcome = start_as_foretold(node, self.said.append)
        self.said.append(repr(outcome))

        if live:
            assert outcome.status == 0, "1: a node with a password starts"
            assert node.password == live, "2: a usable password is never changed"
        elif reachable:
            assert node.password in reachable, "3: the real password is used"
        elif node.late is not None:
            assert (outcome.status, node.disk()) == (75, disk), "3: nothing is invented"
            return
        elif node.seed and not is_nameless_clone:
            assert node.password == derive_identity(node.seed, "").password, "5: from the seed"
        else:
            assert node.password not in self.secrets, "5: a new password is unrelated to any other"
        assert kept <= self.on_disk(node), "4: no password is destroyed"
        self.secrets.add(node.password)

        name = (node.read(NAME_FILE) or "").partition("=")[2] or node.read(
            "/proc/sys/kernel/hostname"
        )
        assert outcome.node_name == name == assess(Root(str(node.root)), None).node.name, (
            "6: truthful"
        )
        self.join(node, name)

    def join(self, node, name):
        if name == "localhost":
            return  # Every such host is one Node without the tool too.
        if self.server.probe(name, node.password).status != 200:
            kept, registered = self.on_disk(node), dict(self.server.secrets)
            verdict = check.check(Root(str(node.root)), None, heal=True)
            self.said.append(repr(verdict))
            assert self.server.secrets == registered, "healing registers nothing"
            assert kept <= self.on_disk(node), "4: no password is destroyed"
            assert (verdict.word == "accepted") == (self.server.secrets[name] == node.password)
            if verdict.word != "accepted":
                return
        assert self.server.owners.setdefault(name, node) is node, (
            "1: two machines are never one Node"
        )
        node.write(CERTIFICATE, kubelet_certificate(name).pem)

    @rule(
        machine=machines, what=st.sampled_from(["/etc/rancher/node", PASSWORD, "/var/lib/rancher"])
    )
    def lose(self, machine, what):
        self.pick(machine).remove(what)

    @rule(machine=machines)
    def overwrite(self, machine):
        self.intruders += 1
        self.secrets.add(password := f"intruder-{self.intruders}-password")
        self.pick(machine).write(PASSWORD, password)

    @rule(machine=machines, store=stores)
    def damage(self, machine, store):
        node = self.pick(machine)
        if text := node.read(RECORDS[store]):
            node.write(RECORDS[store], text.partition('"checksum"')[0])

    @rule(machine=machines, store=st.none() | stores)
    def make_late(self, machine, store):
        node = self.pick(machine)
        node.late = store
        node.write("/etc/fstab", "" if store is None else f"LABEL=x {STORES[store]} xfs nofail")

    @rule(machine=machines, form=st.sampled_from(["{}lder", "{}lder.lan", "{}sh", "localhost"]))
    def rename(self, machine, form):
        node = self.pick(machine)
        node.set_hostname(form.format(node.stem))

    # With no sound record on the disk, nothing could tell a clone from its original.
    @precondition(lambda self: len(self.nodes) == 1 and self.own_copies(self.nodes[0]))
    @rule(hostname=st.sampled_from(["localhost", "blder"]), keeps_password=st.booleans())
    def clone(self, hostname, keeps_password):
        original = self.nodes[0]
        shutil.copytree(original.root, self.top / "b")
        node = Node(self.top / "b", hostname, MACHINE_B)
        node.seed, node.late, node.stem = original.seed, original.late, "b"
        node.remove(*([] if keeps_password else [PASSWORD]))
        self.nodes.append(node)
        self.boot(1)

    @rule(machine=machines)
    def rotate(self, machine):
        node = self.pick(machine)
        kept = self.on_disk(node)
        try:
            standby = stage_standby(Root(str(node.root)), None).password
        except Problem as problem:
            self.said.append(repr(problem.finding))
            return
        assert kept <= self.on_disk(node), "4: no password is destroyed"
        self.secrets.add(standby)
        for name in [name for name, owner in self.server.owners.items() if owner is node]:
            self.server.secrets[name] = standby

    @invariant()
    def nothing_said_holds_a_secret(self):
        assert not [secret for secret in self.secrets if secret in "".join(self.said)], "6: no leak"


class Lives(World):
    """Two boards with UEFI variables, whose disks are re-imaged, swapped and renamed."""

    @initialize(keeps=st.booleans(), is_seeded=st.booleans(), with_id=st.booleans())
    def provision(self, keeps, is_seeded, with_id):
        self.settings = {"keep_in_firmware": keeps, "timeout": 1}
        self.is_seeded, self.with_id, self.running = is_seeded, with_id, {}
        for name, uuid in (("w1", MACHINE_A), ("w2", MACHINE_B)):
            self.nodes.append(node := Node(self.top / name, name, uuid))
            node.path(EFI_DIRECTORY).mkdir(parents=True)
            self.write_image(node, name)
            node.configure(keep_in_firmware=True)  # An earlier life that did ask for firmware.
            self.start(node)

    def write_image(self, node, name):
        node.wipe()
        node.write(*HOOK)
        node.write("/etc/hostname", name)
        node.write(AGENT_CONFIG, "with-node-id: true" * self.with_id)
        node.configure(**self.settings)
        if self.is_seeded:
            node.write(SEED, name.encode().hex().ljust(64, "0"))

    def is_free(self, name, machine):
        other = self.nodes[1 - machine]
        return name not in (other.read("/etc/hostname"), self.running.get(other))

    def start(self, node, is_name_late=False, is_firmware_silent=False):
        hostname, live, root = node.read("/etc/hostname"), node.password, Root(str(node.root))
        node.remove("/run")
        node.set_hostname("localhost" if is_name_late else hostname)
        self.running.pop(node, None)

        def pause(*_):  # The name comes during the first pause. The firmware never does.
            was_late = node.read("/proc/sys/kernel/hostname") != hostname
            node.set_hostname(hostname)
            return was_late

        with ExitStack() as troubles:
            troubles.enter_context(mock.patch("nodepw_agent.node.ensure._NAME_SECONDS", 30))
            troubles.enter_context(mock.patch.object(Deadline, "pause", pause))
            if is_firmware_silent:
                silent = mock.patch.object(efi, "read", side_effect=OSError(errno.EIO, "silent"))
                troubles.enter_context(silent)
            result = ensure(root, None, self.said.append)
        assert result.status == 0 and live in (None, node.password), "1 and 2: it starts as it was"
        name = result.node_name
        if name.startswith("localhost"):
            assert live, "a node with no password waits for its name"
            return
        assert name.startswith(hostname) or (live and is_name_late), "no earlier life names it"
        if self.server.probe(name, node.password).status != 200:
            check.check(root, None, heal=True)
        if self.server.secrets[name] == node.password:
            assert name not in self.running.values(), "1: two machines are never one Node"
            self.running[node] = name
            node.write(CERTIFICATE, kubelet_certificate(name).pem)

    @rule(machine=machines, is_name_late=st.booleans(), is_silent=st.booleans())
    def reboot(self, machine, is_name_late, is_silent):
        self.start(self.nodes[machine], is_name_late, is_silent)

    @rule(machine=machines, name=names, is_name_late=st.booleans(), is_silent=st.booleans())
    def reimage(self, machine, name, is_name_late, is_silent):
        node = self.nodes[machine]
        if self.is_free(name, machine):
            was, is_same_image = self.running.get(node), node.read("/etc/hostname") == name
            node.set_hostname(node.read("/etc/hostname"))
            status = assess(Root(str(node.root)), None)
            self.write_image(node, name)
            self.start(node, is_name_late, is_silent)
            if status.outlook.survives.reimage and was == status.node.name and is_same_image:
                assert is_silent or self.running.get(node) == was, '6: "survives" comes true'

    @rule(machine=machines, name=names)
    def rename(self, machine, name):
        if self.is_free(name, machine):
            self.nodes[machine].write("/etc/hostname", name)
            self.start(self.nodes[machine])

    @rule(is_name_late=st.booleans())
    def swap_disks(self, is_name_late):
        for top in ("/etc", "/var"):
            one, other = (node.path(top) for node in self.nodes)
            aside = one.rename(self.top / "in-transit")
            other.rename(one)
            aside.rename(other)
        self.running.clear()
        for node in self.nodes:
            self.start(node, is_name_late)


class Promises(World):
    """One machine with any mix of RAM, disks, firmware and seed, rebooted and re-imaged."""

    @initialize(
        in_ram=st.sets(st.sampled_from(["/etc/rancher/node", CONFIG, "/var", "/state"])),
        has_uefi=st.booleans(),
        seed=st.sampled_from([None, "node", "fleet"]),
        with_id=st.booleans(),
    )
    def provision(self, in_ram, has_uefi, seed, with_id):
        self.node, self.in_ram, self.joined_as = Node(self.top, "alder"), in_ram, None
        self.settings = {"seed": {"path": "/seed", "scope": seed}} if seed else {}
        self.image = dict(
            [HOOK, ("/seed", "ab" * 32), (AGENT_CONFIG, "with-node-id: true" * with_id)]
        )
        ram = tuple(f"{self.node.path(path)}/" for path in in_ram)
        self.patches.append(
            mock.patch.object(
                durability, "why_volatile", lambda p: "RAM" if f"{p}/".startswith(ram) else None
            )
        )
        self.patches[-1].start()
        if has_uefi:
            self.node.path(EFI_DIRECTORY).mkdir(parents=True)
        self.write_image()
        self.node.configure(**self.settings)

    def write_image(self):
        for path, text in self.image.items():
            self.node.write(path, text)

    @rule(
        change=st.sampled_from(
            [
                {"keep_in_firmware": True},
                {"keep_in_firmware": False},
                {"stores": []},
                {"stores": [{"path": "/state"}]},
                {"stores": [{"type": "efi"}]},
                {"name": "always"},
            ]
        )
    )
    def configure(self, change):
        self.settings |= change
        self.node.configure(**self.settings)

    @rule(hostname=st.sampled_from(["alder", "alder.lan", "ash"]))
    def rename(self, hostname):
        self.node.set_hostname(hostname)

    @rule()
    def overwrite(self):
        self.intruders += 1
        self.node.write(PASSWORD, f"intruder-{self.intruders}")

    @rule()
    def start(self):
        result = start_as_foretold(self.node, self.said.append)
        if result.node_name:
            self.node.has_joined_as(result.node_name)
            self.joined_as = result.node_name

    @precondition(lambda self: self.node.password)
    @rule(event=st.sampled_from(["reboot", "reimage"]))
    def go_through(self, event):
        node, password = self.node, self.node.password
        before = assess(Root(str(node.root)), None).outlook
        joined_as = self.joined_as if node.read(CERTIFICATE) else None
        configuration = node.read(CONFIG) if CONFIG not in self.in_ram else None
        node.remove("/run", *(self.in_ram if event == "reboot" else ["/etc", "/var", "/state"]))
        self.write_image()
        if configuration:
            node.write(CONFIG, configuration)
        result = start_as_foretold(node, self.said.append)
        came_back = node.password == password and before.next_start.node_name in (
            None,
            result.node_name,
        )
        if joined_as and before.next_start.node_name not in (None, joined_as):
            came_back = False  # Its next start makes it another Node, whatever the event.
        if getattr(before.survives, event):
            assert came_back, "6: a node that is said to survive an event does"
        elif before.next_start.node_name:
            assert not came_back, "6: nor is a safe node said to be at risk"


_PHASES = [Phase.generate]  # Shrinking a history takes minutes.
Histories.TestCase.settings = settings(max_examples=40, stateful_step_count=40, phases=_PHASES)
Promises.TestCase.settings = settings(max_examples=80, stateful_step_count=15, phases=_PHASES)
Lives.TestCase.settings = settings(max_examples=40, stateful_step_count=12, phases=_PHASES)
TestHistories, TestLives, TestPromises = Histories.TestCase, Lives.TestCase, Promises.TestCase
