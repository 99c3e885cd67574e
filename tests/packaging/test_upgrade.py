"""From each earlier release to this one and back. The node starts as itself at each step."""

import pytest

from nodepw_agent import __version__
from tests.packaging.conftest import WITH_OLD_RELEASE
from tests.packaging.guest import PACKAGE_COMMANDS
from tests.support.dist import RELEASES, release_file
from tests.support.node import PASSWORD

pytestmark = [pytest.mark.slow, WITH_OLD_RELEASE]

FIRST_VERSION = "0.1.0"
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


def start_after_losing_the_password(guest):
    """The program's version, the password and name that the agent got, and any failed units."""
    guest.inside("rm -r /etc/rancher/node")
    return guest.boot(REPORT).splitlines()


def as_itself(version):
    return [f"nodepw-agent {version}", JOINED, "node-1"]


@pytest.mark.parametrize("kind", PACKAGE_COMMANDS)
@pytest.mark.parametrize("earlier", RELEASES)
def test_by_package(joined, old_release, earlier, kind):
    commands = PACKAGE_COMMANDS[kind]
    old, new = (old_release(kind, earlier), earlier), (release_file(kind), __version__)
    for file, version in (old, new, old):
        joined.add(file, "/package")
        assert "not saved" not in joined.beside(commands["install"]).stderr
        assert joined.beside(commands["verify"]).stdout == ""
        # Only the first release has pydantic, and only it has no licence.
        left = joined.inside("find /usr -name pydantic -o -path '*/licenses/nodepw-agent'").stdout
        is_first = version == FIRST_VERSION
        assert ("pydantic" in left, "licenses/nodepw-agent" in left) == (is_first, not is_first)
        assert start_after_losing_the_password(joined) == as_itself(version)


@pytest.mark.parametrize("earlier", RELEASES)
def test_by_bundle(joined, old_release, earlier):
    def replace_program(file, version, *install_options):
        """It runs first under the other release's units, then under its own."""
        joined.add(file, PROGRAM)
        started, expected = start_after_losing_the_password(joined), as_itself(version)
        if earlier == FIRST_VERSION:  # It kept the pinned name in another file. The manual says so.
            del started[2], expected[2]
        assert started == expected
        joined.inside(" ".join(["nodepw-agent install", *install_options]))
        assert start_after_losing_the_password(joined) == as_itself(version)

    joined.add(old_release("run", earlier), PROGRAM)
    joined.inside("nodepw-agent install")
    assert start_after_losing_the_password(joined) == as_itself(earlier)

    replace_program(release_file("run"), __version__, "--report")
    joined.inside("nodepw-agent install --no-report")
    replace_program(old_release("run", earlier), earlier)
