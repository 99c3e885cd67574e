"""Whether anything on this host runs the hook, now and after a reboot."""

import os

from nodepw_agent.agent.unit import DROP_IN, Unit
from nodepw_agent.findings import Finding, info, warning
from nodepw_agent.host import durability
from nodepw_agent.host.root import Root


def why_hook_cannot_run(root: Root, unit: Unit) -> Finding | None:
    install = root.command("install", "--unit", unit.name)
    if not unit.hook:
        return warning("not-installed", f"The hook is not installed on {unit.name}.", install)
    program = unit.hook_program
    if root.is_host and program.startswith("/") and not os.access(program, os.X_OK):
        message = f"The hook runs {program}, which is missing or not executable."
        return warning("program-missing", message, f"Put it back, or: {install}")
    return None


def hook_flaws(root: Root, unit: Unit) -> list[Finding]:
    findings = []
    if unit.hook_file.endswith(f"/{DROP_IN}") and not unit.has_own_pin_file:
        message = (
            f"{root.shown(unit.hook_file)} is from an earlier release. It keeps a healthy node "
            "down if the unit's PATH lacks /usr/bin."
        )
        fix = f"{root.command('install')}\nIf provisioning supplies the file, render that again."
        findings.append(warning("hook-outdated", message, fix))
    has_program = root.is_host and unit.hook_program.startswith("/")
    for path in (unit.hook_file, *([unit.hook_program] if has_program else [])):
        if not durability.comes_back_at_boot(root, path):
            message = (
                f"{root.shown(path)} is {durability.why_path_volatile(root, path)}, so the hook "
                "is there after a reboot only if something installs it again."
            )
            fix = "Add the hook to what boots this host: nodepw-agent render ignition"
            return [*findings, info("wiring-not-durable", message, fix)]
    return findings
