"""From each earlier release to this one and back. The node starts as itself at each step."""

import pytest

from tests.packaging.conftest import OLD_VERSION, WITH_OLD_RELEASE
from tests.packaging.guest import PACKAGE_COMMANDS
from tests.packaging.unpacked import VERSION_LINE
from tests.support.dist import release_file
from tests.support.node import PASSWORD

pytestmark = [pytest.mark.slow, WITH_OLD_RELEASE]

OLD_VERSION_LINE = f"nodepw-agent {OLD_VERSION}\n"
PROGRAM = "/usr/local/bin/nodepw-agent"
JOINED = "0123456789abcdef0123456789abcdef"
# It fails if it has no password, where the real one would make up a new one and be refused.
AGENT = f"""
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/bin/cp {PASSWORD} /run/password-used
ExecStart=/bin/sh -c 'env >/run/environment-used'
"""
START_AGENT = "[Unit]\nWants=rke2-agent.service\nAfter=rke2-agent.service\n"
REPORT = """
nodepw-agent --version
cat /run/password-used
echo "$(sed -n 's/^RKE2_NODE_NAME=//p' /run/environment-used)"
systemctl list-units --failed --plain --no-legend '*nodepw*' 'rke2*'
"""


@pytest.fixture
def joined(guest):
    guest.write("/etc/hostname", "node-1\n")
    guest.write(PASSWORD, f"{JOINED}\n", 0o600)
    guest.write("/etc/systemd/system/rke2-agent.service", AGENT)
    guest.write("/etc/systemd/system/scenario.service.d/agent.conf", START_AGENT)
    return guest


def assert_starts_after_losing_its_password(guest, version_line, pinned_name="node-1"):
    guest.inside("rm -r /etc/rancher/node")
    assert guest.boot(REPORT) == f"{version_line}{JOINED}\n{pinned_name}\n"


@pytest.mark.parametrize("kind", PACKAGE_COMMANDS)
def test_by_package(joined, old_release, kind):
    commands = PACKAGE_COMMANDS[kind]
    for file, version_line in (
        (old_release(kind), OLD_VERSION_LINE),
        (release_file(kind), VERSION_LINE),
        (old_release(kind), OLD_VERSION_LINE),
    ):
        joined.add(file, "/package")
        assert "not saved" not in joined.beside(commands["install"]).stderr
        assert joined.beside(commands["verify"]).stdout == ""
        # Only the first release has pydantic, and only this one has a licence.
        left = joined.inside("find /usr -name pydantic -o -path '*/licenses/nodepw-agent'").stdout
        is_old = version_line == OLD_VERSION_LINE
        assert ("pydantic" in left, "licenses/nodepw-agent" in left) == (is_old, not is_old)
        assert_starts_after_losing_its_password(joined, version_line)


@pytest.mark.parametrize("kind", ["deb", "run"])
def test_from_the_second_release(joined, old_release, kind):
    old = (old_release(kind, "0.2.0"), "nodepw-agent 0.2.0\n")
    for step, (file, version_line) in enumerate([old, (release_file(kind), VERSION_LINE), old]):
        joined.add(file, PROGRAM if kind == "run" else "/package")
        if kind != "run":
            joined.beside(PACKAGE_COMMANDS[kind]["install"])
        elif step == 0:
            joined.inside("nodepw-agent install")
        assert_starts_after_losing_its_password(joined, version_line)


def test_by_bundle(joined, old_release):
    joined.add(old_release("run"), PROGRAM)
    joined.inside("nodepw-agent install")
    assert_starts_after_losing_its_password(joined, OLD_VERSION_LINE)

    # Each program runs first under the other release's units, then under its own.
    joined.add(release_file("run"), PROGRAM)
    assert_starts_after_losing_its_password(joined, VERSION_LINE)
    joined.inside("nodepw-agent install --report")
    assert_starts_after_losing_its_password(joined, VERSION_LINE)

    joined.inside("nodepw-agent install --no-report")
    joined.add(old_release("run"), PROGRAM)
    # The old program writes the name where the new drop-in does not look. The manual says so.
    assert_starts_after_losing_its_password(joined, OLD_VERSION_LINE, pinned_name="")
    joined.inside("nodepw-agent install")
    assert_starts_after_losing_its_password(joined, OLD_VERSION_LINE)
