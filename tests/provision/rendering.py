"""`render` in this process, and readers for what it prints."""

import base64
import email
import re
from pathlib import Path

import pytest

from nodepw_agent.findings import Problem
from nodepw_agent.provision.render import render, single_text
from nodepw_agent.provision.request import Inputs, RenderOptions, check_options
from tests.support.node import vectors

CASES = Path(__file__).with_name("cases")
FLEET = vectors("derivation")["fleet_keys"][0]
DROP_IN = "90-nodepw-agent.conf"
HOOK = f"/etc/systemd/system/rke2-agent.service.d/{DROP_IN}"
FETCHED = {"bundle": "b.run", "bundle_url": "http://127.0.0.1:1/b.run"}
OWN_SEED = {"node": FLEET["name"], "fleet_key": "key"}


def case(name):
    return (CASES / "bases" / name).read_text()


def with_findings(format_, base=None, config=None, bundle_data=b"#!/bin/sh\n", **options):
    options = RenderOptions(format_, **options)
    check_options(options)
    inputs = Inputs(
        config=config and config.encode(),
        base=base.encode() if isinstance(base, str) else base,
        bundle=bundle_data,
        embedded=FLEET["fleet_key"].encode(),
        fleet_key=bytes.fromhex(FLEET["fleet_key"]),
    )
    result = render(options, inputs)
    return single_text(options, result), {each.code: each for each in result.findings}


def rendered(format_, base=None, **options):
    return with_findings(format_, base, **options)[0]


def refusal(format_, base, **options):
    """The message and the fix."""
    with pytest.raises(Problem) as caught:
        rendered(format_, base, **options)
    assert caught.value.finding.code == "base-invalid"
    return f"{caught.value.finding.message} {caught.value.finding.fix}"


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
