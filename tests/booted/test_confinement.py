"""A guest shares this machine's kernel, and must not be able to power it off."""

import pytest

from tests.packaging.guest import Guest as PackageGuest
from tests.support.guest import Guest

pytestmark = pytest.mark.slow

CAP_SYS_BOOT = 1 << 22
SHOW_CAPABILITIES = "sed -n 's/^CapBnd://p' /proc/1/status"


@pytest.mark.parametrize(
    "output_of",
    [
        lambda top, script: Guest(top, agent_enabled=False).boot(script).stdout,
        lambda top, script: PackageGuest(top).boot(script),
        lambda top, script: PackageGuest(top).inside(script).stdout,
    ],
    ids=["booted", "booted with packages", "package scripts"],
)
def test_the_first_process_cannot_gain_the_right_to_reboot(tmp_path, output_of):
    assert not int(output_of(tmp_path, SHOW_CAPABILITIES), 16) & CAP_SYS_BOOT
