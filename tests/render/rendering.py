"""`render` through the command line, and readers for what it prints."""

import email
import os
import re
import subprocess
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

import yaml

from tests.support.node import Node, run, vectors

CASES = Path(__file__).with_name("cases")
FLEET = vectors("derivation")["fleet_keys"][0]
DROP_IN = "90-nodepw-agent.conf"
HOOK = f"/etc/systemd/system/rke2-agent.service.d/{DROP_IN}"
FETCHED = {"bundle": "b.run", "bundle_url": "http://127.0.0.1:1/b.run"}
OWN_SEED = {"node": FLEET["name"], "fleet_key": "key"}
_FINDING = re.compile(r"^(info|warning|error): (.*) \[([\w-]+)\]\n((?: .*\n)*)", re.MULTILINE)


class Said(NamedTuple):
    severity: str
    message: str
    fix: str


def case(name):
    return (CASES / "bases" / name).read_text()


def _run(format_, base, config=None, bundle_data=b"#!/bin/sh\n", units=(), **options):
    """Options are named as their flags are. `base` and `config` are the files' contents."""
    files = {"key": FLEET["fleet_key"], "seed": FLEET["seed"], "nodes": "w1\n"}
    files |= {"base": base, "config": config, options.get("bundle", "b.run"): bundle_data}
    options |= {name: name for name in ("base", "config") if files[name] is not None}
    arguments = [f"--unit={unit}" for unit in units]
    for name, value in options.items():
        arguments.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    with tempfile.TemporaryDirectory() as directory:
        for name, data in files.items():
            data = data.encode() if isinstance(data, str) else data
            Path(directory, name).write_bytes(data or b"")
        return run("render", format_, *arguments, cwd=directory)


def _findings(stderr):
    return {
        code: Said(severity, message, textwrap.dedent(fix).removeprefix("fix: ").strip())
        for severity, message, code, fix in _FINDING.findall(stderr)
    }


def with_findings(format_, base=None, **options):
    result = _run(format_, base, **options)
    assert result.status == 0, result
    return result.stdout, _findings(result.stderr)


def rendered(format_, base=None, **options):
    return with_findings(format_, base, **options)[0]


def refusal(format_, base, **options):
    """The message and the fix."""
    result = _run(format_, base, **options)
    assert (result.status, result.stdout) == (1, ""), result
    said = _findings(result.stderr)["base-invalid"]
    return f"{said.message} {said.fix}"


def parts(user_data):
    """Each part's type and bytes, by the two calls that cloud-init makes."""
    leaves = (
        each for each in email.message_from_string(user_data).walk() if not each.is_multipart()
    )
    return [(each.get_content_type(), each.get_payload(decode=True)) for each in leaves]


def script_in(output):
    """Our script, from a boothook, MIME, a cloud-config or a Cluster API template."""
    if output.startswith("Content-Type:"):
        output = parts(output)[0][1].decode()
    if output.startswith("#cloud-boothook"):
        return output.removeprefix("#cloud-boothook\n")
    config = next(yaml.safe_load_all(output))
    if "bootcmd" in config:
        return config["bootcmd"][0]
    return config["spec"]["template"]["spec"]["files"][0]["content"]


class ScriptHost(Node):
    """Runs our shell text with no privileges, by putting a scratch root before its paths.

    systemctl only notes its arguments, and curl gives what is in /served.
    """

    def __init__(self, root, hostname="node-1"):
        super().__init__(root, hostname)
        self.path("/etc/systemd/system").mkdir(parents=True, exist_ok=True)
        tools = {
            "systemctl": f'echo "$@" >>{self.root}/systemctl',
            "curl": f'echo "$7" >>{self.root}/asked; cat {self.root}/served >"$6"',
            "wget": "exit 4",
            "sync": "",
            "sleep": f"test ! -e {self.root}/meanwhile || sh {self.root}/meanwhile",
            "nodepw-agent": f'echo "$@" >>{self.root}/ran',
        }
        for name, body in tools.items():
            self.write(f"/tools/{name}", f"#!/bin/sh\n{body}\n", 0o755)

    def rooted(self, text):
        return re.sub(r"(?<![\w.])/(etc|var|usr/local|opt)\b", rf"{self.root}\g<0>", text)

    def shell(self, text, instance="first"):
        assert not re.search(r"base64 -d .*fetch-bundle", text), "its paths cannot be rooted"
        self.write("/var/lib/cloud/data/instance-id", f"{instance}\n")
        env = {"PATH": f"{self.root}/tools:{os.defpath}"}
        options = {"env": env, "cwd": self.root, "capture_output": True, "text": True}
        return subprocess.run(["sh", "-c", self.rooted(text)], timeout=20, **options)

    def texts(self):
        """By path, the text of each file below /etc and /var."""
        below = (*self.path("/etc").rglob("*"), *self.path("/var").rglob("*"))
        found = (path for path in below if path.is_file())
        texts = {f"/{path.relative_to(self.root)}": path.read_text() for path in found}
        return {path: text.replace(str(self.root), "") for path, text in texts.items()}


def written(output):
    """By path, the files that our script in this output writes."""
    with tempfile.TemporaryDirectory() as directory:
        host = ScriptHost(directory)
        before, done = host.texts(), host.shell(script_in(output))
        assert done.returncode == 0, done.stderr
        return {path: text for path, text in host.texts().items() if path not in before}


def filled_in(template, **values):
    """As Terraform's templatefile does, for a name, `indent` and `for`. Any other tag fails."""

    def loop(match):
        return "".join(match[3].replace(f"${{{match[1]}}}", each) for each in values[match[2]])

    def value(match):
        if indent := re.fullmatch(r"indent\((\d+), (\w+)\)", match[1]):
            return values[indent[2]].replace("\n", "\n" + " " * int(indent[1]))
        return values[match[1]]

    text = re.sub(r"%\{ for (\w+) in (\w+) ~\}\n(.*?)%\{ endfor ~\}\n", loop, template, flags=re.S)
    assert "%{" not in text and "$${" not in text
    return re.sub(r"\$\{(.*?)\}", value, text)
