"""`status` and `install` say what is so."""

import time

import pytest

from nodepw_agent.stores import sealing
from tests.support.node import (
    AGENT_CONFIG,
    CERTIFICATE,
    CONFIG,
    ID,
    PASSWORD,
    RECORDS,
    SEED,
    SEED_TEXT,
)
from tests.support.parts import REPOSITORY
from tests.support.pki import kubelet_certificate

UNITS = "/etc/systemd/system"
CREDENTIALS = REPOSITORY / "tests/stores/credentials"
BLOCKERS = {
    "store-unavailable": ("/etc/fstab", "LABEL=x /var/lib xfs nofail"),
    "not-mounted": ("/etc/fstab", "LABEL=x /etc/rancher/node xfs nofail"),
    "config-invalid": (f"{CONFIG}.d/typo.yaml", "stoers: []"),
    "seed-invalid": (SEED, "abc"),
    "seed-unavailable": (f"{CONFIG}.d/seed.yaml", "seed: {path: /absent}"),
    "password-too-large": (PASSWORD, "\0" * 5000),
}


@pytest.mark.parametrize("code", BLOCKERS)
def test_when_the_agent_could_not_start_status_says_that_with_the_hooks_finding(node, code):
    node.configure(timeout=1)
    node.ok("install")
    node.write(*BLOCKERS[code])
    status, hook = node.status(), node.run("ensure", "--json")
    assert status.json["next_start"] == {"action": "failed", "node_name": None, "can_start": False}
    assert (status.status, status.json["survives"]) == (1, {"reboot": False, "reimage": False})
    own = hook.json["findings"][-1]
    assert own["code"] == code
    assert status.json["findings"][0] == {
        **own,
        "message": f"The agent could not start. {own['message']}",
    }
    assert "The hook mends" not in status.stdout
    assert "nodepw_agent_can_start 0" in node.run("status", "--prometheus").stdout


@pytest.mark.parametrize(
    "spoil", ["mount -o remount,ro .", "cat /dev/zero >fill || true", "touch rancher"]
)
def test_an_etc_that_cannot_be_written_is_foreseen(joined, namespace, spoil):
    joined.remove("/etc")
    namespace.tmpfs(joined.path("/etc"), "size=64k")
    namespace.sh(f"cd {joined.path('/etc')}; {spoil}")
    message = namespace.adopt(joined).status().finding("live-unwritable")["message"]
    assert message.startswith("The agent could not start with the hook installed.")


def test_a_new_password_on_a_node_that_had_joined_is_a_warning(node):
    node.write(CERTIFICATE, kubelet_certificate("node-1").pem)
    assert node.status().finding("password-lost") == node.ensure().finding("password-lost")
    assert node.ensure().codes == []


@pytest.mark.parametrize("written_by", ["hand", "ignition", "the image"])
def test_a_configuration_in_ram_counts_only_if_the_boot_brings_it(node, namespace, written_by):
    for place in ("/etc", "/var"):
        namespace.tmpfs(node.path(place))
    namespace.adopt(node).write(PASSWORD, "joined")
    node.write(
        "/proc/stat", f"btime {int(time.time()) + (60 if written_by == 'the image' else -60)}"
    )
    node.configure(stores=[{"path": "/state"}])
    node.ok("install")
    if written_by == "ignition":
        node.write("/etc/.ignition-result.json", "{}")
    status = node.status()
    assert status.json["survives"]["reboot"] == (written_by != "hand")
    if written_by == "hand":
        assert f"{CONFIG}, which is in RAM" in status.finding("not-durable")["message"]


@pytest.mark.parametrize("upper", ["/etc", "/var/lib/overlay/1/etc"], ids=["flatcar", "suse"])
@pytest.mark.parametrize("in_ram", [False, True])
def test_an_etc_overlay_from_the_initrd_is_followed(node, namespace, tmp_path, upper, in_ram):
    sysroot = tmp_path / "sysroot"
    namespace.sh(f"mkdir {sysroot} {tmp_path}/lower; mount --make-rprivate /")
    namespace.tmpfs(sysroot) if in_ram else namespace.sh(f"mount --bind {node.root} {sysroot}")
    layers = f"lowerdir={tmp_path}/lower,upperdir={sysroot}{upper},workdir={sysroot}/work"
    namespace.sh(
        f"mkdir -p {sysroot}{upper} {sysroot}/etc {sysroot}/work; "
        f"mount -t overlay overlay -o {layers} {sysroot}/etc; mount --move {sysroot} {node.root}"
    )
    namespace.adopt(node).write(PASSWORD, "joined")
    assert node.status().json["survives"]["reboot"] is not in_ram


@pytest.mark.parametrize(("file", "is_bound"), [("tpm2", False), ("tpm2-pcr7", True)])
def test_systemd_262s_credentials_are_read_for_what_they_are(file, is_bound):
    seal = sealing.seal_of((CREDENTIALS / f"systemd262-{file}.cred").read_bytes())
    assert seal == ("systemd-creds", False, True, False, is_bound, True)


def test_nothing_is_claimed_of_a_credential_of_an_unknown_kind(node, tmp_path):
    node.write(SEED, "AAAA" + (CREDENTIALS / "systemd262-tpm2-pcr7.cred").read_text()[4:])
    opener = tmp_path / "systemd-creds"  # A later systemd, which cannot be installed here.
    opener.write_text(f"#!/bin/sh\necho {SEED_TEXT}\n")
    opener.chmod(0o755)
    status = node.status(env={"PATH": str(tmp_path)})
    assert not status.json["survives"]["reimage"]
    assert "may not open" in status.finding("reimage-unprotected")["message"]
    assert "key on this disk" not in status.stdout and "pcr-bound" not in status.codes


def test_a_stored_id_that_differs_from_the_live_one_is_no_survival(joined, namespace):
    joined.remove("/etc")
    namespace.tmpfs(joined.path("/etc"))
    namespace.adopt(joined).write(AGENT_CONFIG, "with-node-id: true")
    joined.ensure()
    joined.came_with_the_image()
    assert joined.ok("install", "--json").json["survives"]["reboot"]
    joined.write(ID, "ffffffff")
    assert not joined.status().json["survives"]["reboot"]


def test_import_refuses_to_replace_only_the_id(joined, tmp_path):
    joined.ok("export", tmp_path / "export")
    joined.write(AGENT_CONFIG, "with-node-id: true")
    joined.write(ID, "ffffffff")
    result = joined.run("import", tmp_path / "export", "--json")
    assert "password or id" in result.finding("password-exists")["message"]
    assert joined.read(ID) == "ffffffff"


def test_after_rotate_status_names_the_step_that_is_left(joined):
    joined.ok("rotate")
    fix = joined.status().finding("standby-staged")["fix"]
    assert "cluster repair node-1 --yes --hash" in fix and "check --heal" in fix


def test_with_only_the_kubelet_hooked_it_reports_on_that(node):
    node.write("/var/lib/kubelet/pki/kubelet-client-current.pem", kubelet_certificate("node-1").pem)
    node.ok("install", "--unit", "kubelet")
    status = node.status()
    assert (status.status, status.json["unit"]) == (0, "kubelet.service")
    assert not node.ok("install", "--json").json["changed"]


def test_install_says_whether_it_changed_anything(joined):
    def changed(*arguments):
        return joined.ok("install", "--json", *arguments).json["changed"]

    assert [changed(), changed()] == [True, False]
    joined.remove(RECORDS[0])
    assert [changed(), changed()] == [True, False]
    timer = joined.path(f"{UNITS}/nodepw-agent-report.timer")
    assert [changed("--report"), changed("--report"), changed()] == [True, False, False]
    assert timer.exists()
    assert [changed("--no-report"), changed("--no-report"), timer.exists()] == [True, False, False]


def test_uninstall_leaves_an_operators_mask_and_removes_the_report(joined):
    masks = [f"{UNITS}/nodepw-agent-heal@.service", f"{UNITS}/k3s.service.d/90-nodepw-agent.conf"]
    for mask in map(joined.path, masks):
        mask.parent.mkdir(parents=True, exist_ok=True)
        mask.symlink_to("/dev/null")
    joined.ok("install", "--report")
    joined.ok("uninstall")
    left = [path for path in joined.path(UNITS).rglob("*") if not path.is_dir()]
    assert sorted(left) == sorted(map(joined.path, masks))


def test_a_refusal_shows_in_status_metrics_and_install(joined, supervisor):
    joined.ok("install")
    supervisor.secrets["node-1"] = "another"
    joined.run("check")
    status = joined.status()
    assert (status.status, status.json["verdict"]["accepted"]) == (1, False)
    assert status.json["verdict"]["time"] in status.finding("password-mismatch")["message"]
    assert "nodepw_agent_refused 1" in joined.run("status", "--prometheus").stdout
    assert "REFUSED" in joined.ok("install").stdout
    supervisor.secrets["node-1"] = joined.password
    joined.ok("check")
    assert "accepted the password at" in joined.ok("status").stdout


def test_no_fix_says_that_none_is_needed():
    sources = (REPOSITORY / "nodepw_agent").rglob("*.py")
    assert [path.name for path in sources if "None needed" in path.read_text()] == []


@pytest.mark.parametrize(
    "redirection", [">&-", ">/dev/full", "2>&-", "2>/dev/full", "<&- >&- 2>&-"]
)
@pytest.mark.parametrize("command", ["ensure", "status", "export -", "status --help"])
def test_a_closed_or_full_stream_gives_no_traceback(joined, command, redirection):
    joined.write(PASSWORD, "changed, so that there is a finding to print")
    line = f'exec "$0" {command} --root "$1" {redirection}'
    result = joined.run(through=("sh", "-c", line.replace('"$1"', '"$2"')))
    assert "Exception" not in result.stderr
    if command == "ensure":
        assert (result.status, joined.record()["password"]) == (0, joined.password)
    elif redirection.startswith(">"):
        assert result.status == 1 and "Cannot write" in result.stderr


def test_an_ascii_locale_gives_no_traceback(joined):
    joined.set_hostname("nöde")
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert "n\\xf6de" in joined.run("status", env=ascii_only).stdout


def test_a_name_that_cannot_be_pinned_is_a_warning(joined):
    joined.remove("/run")
    joined.write("/run/nodepw-agent.d", "not a directory")
    assert "not a directory" in joined.ensure().finding("name-not-pinned")["message"].lower()


@pytest.mark.parametrize(
    ("path", "content", "code"),
    [
        (AGENT_CONFIG, "with-node-id: true", "no-id"),
        (AGENT_CONFIG, "cloud-provider-name: aws", "name-from-cloud"),
        (CERTIFICATE, kubelet_certificate("node-1.lan").pem, "name-not-held"),
        (PASSWORD, "joined", "not-saved"),
    ],
    ids=lambda value: value if value[:1].isalpha() and isinstance(value, str) else "",
)
def test_status_explains_itself(node, path, content, code):
    node.write(path, content)
    assert node.status().finding(code)["message"]


def test_what_is_kept_or_left_is_reported(joined):
    joined.write(PASSWORD, b"dam\0aged")
    assert "password.aside-1" in joined.ensure().finding("kept-aside")["message"]
    joined.write(CERTIFICATE, kubelet_certificate("node-1").pem)
    assert (
        CERTIFICATE in joined.ok("forget", "--yes", "--json").finding("certificate-remains")["fix"]
    )
    assert joined.run("forget", "--json").codes == ["not-confirmed"]
    joined.path(PASSWORD).mkdir()
    assert "could not start" in joined.status().finding("live-unreadable")["fix"]
