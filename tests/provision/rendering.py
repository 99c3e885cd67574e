"""`render` through the command line, and readers for what it prints."""

import base64
import email
import re
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

from tests.support.node import run, vectors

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


def written(entries):
    """`write_files`, or Cluster API's `files`."""
    return {
        entry["path"]: base64.b64decode(entry["content"]).decode()
        if "encoding" in entry
        else entry["content"]
        for entry in entries
    }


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
