import base64
import fcntl

import pytest

from nodepw_agent.findings import error, warning
from nodepw_agent.host.root import Root
from nodepw_agent.node.node import Node
from nodepw_agent.server import unattended
from nodepw_agent.server.client import Verdict
from nodepw_agent.server.unattended import heal_until_verdict
from tests.server.commands import check, run_json
from tests.support.node import (
    AGENT_CONFIG,
    CONFIG,
    ID,
    LEFTOVER,
    MACHINE_B,
    PASSWORD,
    SEED,
    SEED_PASSWORD,
    SEED_TEXT,
    vectors,
)

GENERATION_0, _, GENERATION_12, _ = vectors("derivation")["fleet_keys"]
MISMATCH = (403, "unable to verify password for node node-1: hash does not match")


def overwrite(node, supervisor, path=PASSWORD):
    supervisor.secrets["node-1"] = "the-joined-password"
    node.write(path, "overwritten")
    node.ensure()


@pytest.mark.parametrize("path", [PASSWORD, LEFTOVER])
def test_an_earlier_password_is_put_back_and_checked_again(joined, supervisor, path):
    overwrite(joined, supervisor, path)
    assert check(joined, "accepted", "--heal").json["healed_with"] == "earlier"
    assert [probe[1] for probe in supervisor.probes] == [
        "overwritten",
        *["the-joined-password"] * 2,
    ]
    assert (joined.password, joined.read(LEFTOVER)) == ("the-joined-password", None)
    assert [each["password"] for each in joined.record()["earlier"]] == ["overwritten"]
    assert joined.ensure().json["action"] == "unchanged"


def test_the_lock_is_free_during_every_request(joined, supervisor):
    overwrite(joined, supervisor)
    answer, free = supervisor._answer, []

    def noting_the_lock(*request):
        with joined.path("/run/nodepw-agent.lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        free.append(request)
        return answer(*request)

    supervisor._answer = noting_the_lock
    check(joined, "accepted", "--heal")
    assert len(free) == len(supervisor.requests) > 3


def test_a_200_that_does_not_hold_up_is_undone(joined, supervisor):
    overwrite(joined, supervisor)
    supervisor.script = [MISMATCH, (200, b""), MISMATCH]
    check(joined, "rejected", "--heal")
    assert joined.password == "overwritten"


def test_no_other_password_goes_to_a_server_that_is_starting(joined, supervisor):
    overwrite(joined, supervisor)
    supervisor.script, supervisor.starting = [MISMATCH], True
    assert check(joined, "unknown", "--heal").codes == ["server-not-ready"]
    assert (len(supervisor.probes), joined.password) == (1, "overwritten")


def test_a_clone_does_not_heal_into_the_original(node, supervisor):
    node.write(SEED, SEED_TEXT)
    node.ensure()
    supervisor.secrets["node-1"] = SEED_PASSWORD
    node.set_machine(MACHINE_B)
    node.write(PASSWORD, "the-clones-own")
    node.ensure()
    refusal = check(node, "rejected", "--heal").finding("password-mismatch")
    assert "No other password" in refusal["message"]
    assert "on a new board: nodepw-agent import --force" in refusal["fix"]


def test_a_fleet_key_is_not_used_for_a_name_that_the_node_has_taken(node, supervisor):
    node.write(SEED, GENERATION_0["fleet_key"])
    node.configure(seed={"scope": "fleet"})
    node.ensure()
    node.set_hostname("worker-1")
    node.ensure()
    supervisor.secrets["worker-1"] = GENERATION_0["password"]
    check(node, "rejected", "--heal")
    assert len(supervisor.probes) == 1
    assert "--force" in node.run("rotate", "--json").finding("foreign-identity")["fix"]
    node.ok("rotate", "--force")


def test_the_generation_before_is_tried(node, supervisor):
    node.set_hostname("worker-1")
    node.write(SEED, GENERATION_12["fleet_key"])
    node.configure(seed={"scope": "fleet", "generation": 13})
    node.ensure()
    supervisor.secrets["worker-1"] = GENERATION_12["password"]
    assert check(node, "accepted", "--heal").json["healed_with"] == "previous-seed"


@pytest.mark.parametrize("with_seed", [True, False])
def test_a_rotation(joined, supervisor, with_seed):
    if with_seed:
        joined.write(SEED, SEED_TEXT)
    staged, again = (joined.ok("rotate").stdout.strip() for _ in range(2))
    assert joined.password == "the-joined-password"
    assert [
        joined.ok("hash", "--verify", each, "--json").json["matches"] for each in (staged, again)
    ] == ["standby"] * 2
    supervisor.secrets["node-1"] = staged
    assert check(joined, "accepted", "--heal").json["healed_with"] == "standby"
    assert (joined.password == SEED_PASSWORD) is with_seed
    assert (joined.record()["standby"], joined.read(ID)) == ("", "0a1b2c3d")
    if with_seed:
        assert "replace the seed" in joined.ok("rotate", "--json").finding("seed-not-in-use")["fix"]


def test_a_random_standby_needs_a_durable_store(node, namespace):
    namespace.tmpfs(node.path("/var"))
    namespace.adopt(node).ensure()
    before = node.disk()
    result = node.run("rotate", "--json")
    assert (result.status, result.codes, node.disk()) == (1, ["not-durable"], before)


@pytest.mark.parametrize("case", vectors("hashes"))
def test_hash_verify_agrees_with_upstream(node, case):
    node.write(PASSWORD, case["password"])
    assert "live password" in node.ok("hash", "--verify", case["hash"]).stdout
    as_in_the_secret = base64.b64encode(case["hash"].encode()).decode()
    assert run_json(node, "hash", "--verify", as_in_the_secret).json["matches"] == "live"
    node.write(PASSWORD, case["password"] + "x")
    refused = node.run("hash", "--verify", case["hash"], "--json")
    assert (refused.status, refused.codes) == (1, ["password-mismatch"])


def test_hash_prints_only_a_hash_that_the_server_accepts(joined, supervisor):
    result = joined.ok("hash")
    assert (len(result.stdout), result.stderr) == (114, "")
    supervisor.secrets["node-1"] = result.stdout.strip()
    check(joined, "accepted")
    costly = result.stdout.strip().replace(":15:8:", ":30:8:")
    assert (
        "memory"
        in joined.run("hash", "--verify", costly, "--json").finding("corrupt-hash")["message"]
    )


def test_the_unit_asks_nothing_unless_it_could_help_and_then_retries(joined, supervisor):
    joined.ok("check", "--heal", "--unattended")
    overwrite(joined, supervisor)
    joined.configure(heal=False)
    joined.ok("check", "--heal", "--unattended")
    assert supervisor.requests == []
    joined.remove(CONFIG)
    supervisor.script = [(503, "runtime core not ready")]
    joined.ok("check", "--heal", "--unattended")
    assert joined.password == "the-joined-password"
    joined.write(f"{AGENT_CONFIG}.d/cloud.yaml", "cloud-provider-name: aws")
    assert "name-unknown" in joined.ok("check", "--heal", "--unattended").stderr


def test_the_unit_heals_after_the_seed_was_replaced(node, supervisor):
    node.write(SEED, "f" * 64)
    node.ensure()
    node.write(SEED, SEED_TEXT)
    supervisor.secrets["node-1"] = SEED_PASSWORD
    node.ok("check", "--heal", "--unattended")
    assert node.password == SEED_PASSWORD


def test_no_standby_is_staged_that_could_never_go_live(joined):
    joined.write(AGENT_CONFIG, "cloud-provider-name: aws")
    assert joined.run("rotate", "--json").codes == ["name-unknown"]
    assert joined.record()["standby"] == ""


def test_the_unit_tries_again_after_a_refusal_with_no_known_cause(joined, supervisor):
    overwrite(joined, supervisor)
    supervisor.script = [(403, "unable to verify password for node node-1: Unauthorized")]
    assert "rejected-cause-unknown" in joined.ok("check", "--heal", "--unattended").stderr
    assert joined.password == "the-joined-password"


def test_a_password_that_changes_while_the_server_is_asked_is_left_alone(joined, supervisor):
    overwrite(joined, supervisor)
    judge = supervisor._judge

    def while_an_operator_writes(name, password, certified):
        if password == "the-joined-password":
            joined.write(PASSWORD, "the-operators")
        return judge(name, password, certified)

    supervisor._judge = while_an_operator_writes
    assert check(joined, "unknown", "--heal").codes == ["password-changed"]
    assert joined.password == "the-operators"


@pytest.mark.parametrize(
    ("code", "tries"), [("tpm-skipped", 2), ("seed-unavailable", 2), ("name-held", 1)]
)
def test_the_unit_keeps_trying_while_a_password_is_out_of_reach(node, monkeypatch, code, tries):
    refused = Verdict("rejected", (warning(code, "", ""), error("password-mismatch", "", "")))
    verdicts = [Verdict("accepted"), refused]
    monkeypatch.setattr("nodepw_agent.server.check.check", lambda *_, **__: verdicts.pop())
    monkeypatch.setattr("time.sleep", lambda _: None)
    heal_until_verdict(Root(str(node.root)), None, lambda _: None)
    assert 2 - len(verdicts) == tries


def test_the_unit_writes_firmware_that_the_hook_did_not_even_with_healing_off(joined, supervisor):
    variables = joined.path("/sys/firmware/efi/efivars")
    variables.mkdir(parents=True)
    joined.configure(keep_in_firmware=True, heal=False)
    assert run_json(joined, "check", "--heal", "--unattended").status == 0
    (variable,) = variables.iterdir()
    assert b"the-joined-password" in variable.read_bytes() and supervisor.requests == []


@pytest.fixture
def host(joined, supervisor, tmp_path, monkeypatch):
    """Gives the node as the healing unit sees its host, with a systemctl that shows this state."""

    def with_unit(unit, state, kind="notify"):
        shown = f"*--property=SubState*) echo {state};; *--property=Type*) echo {kind};;"
        (tmp_path / "systemctl").write_text(f'#!/bin/sh\ncase "$*" in {shown} esac\n')
        (tmp_path / "systemctl").chmod(0o755)
        node = Node.read(Root(str(joined.root)), unit)
        node.root.is_host = True  # Only now that it has been read: no TPM of this machine's is.
        return node

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(unattended, "_JOIN_SECONDS", 0)
    monkeypatch.setattr(unattended, "save_joining", lambda *_: False)
    return with_unit


@pytest.mark.parametrize(
    ("unit", "state", "kind", "asks"),
    [
        ("rke2-agent.service", "running", "notify", False),
        ("rke2-agent.service", "start", "notify", True),
        ("rke2-server.service", "running", "notify", True),
        # As K3s's installer long wrote an agent's unit. It runs whether or not it is refused.
        ("k3s-agent.service", "running", "exec", True),
    ],
)
def test_the_unit_asks_and_goes_on_asking_unless_the_agent_has_surely_joined(
    host, monkeypatch, unit, state, kind, asks
):
    node = host(unit, state, kind)
    root = node.root
    assert unattended.needs_asking(node) is asks
    verdicts = [Verdict("accepted"), Verdict("unknown", (error("server-unreachable", "", ""),))]
    monkeypatch.setattr("nodepw_agent.server.check.check", lambda *_, **__: verdicts.pop())
    monkeypatch.setattr("time.sleep", lambda _: None)
    assert heal_until_verdict(root, unit, lambda _: None).word == (
        "accepted" if asks else "unknown"
    )
