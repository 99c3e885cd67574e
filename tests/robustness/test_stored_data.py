"""What a release wrote stays in tests/stored for good, and every later release must open it."""

import base64
import json
import shutil

import pytest

from nodepw_agent.cluster import lending
from nodepw_agent.server.report_format import annotation_text, parse_report
from tests.support.node import ID, RECORDS, SEED, SEED_PASSWORD, VARIABLE
from tests.support.parts import REPOSITORY, need_programs, need_root
from tests.support.tpm import Swtpm

STORED = REPOSITORY / "tests/stored"
RELEASES = sorted(STORED.glob("[0-9]*"))
WHOLE = {
    "password": "current-pässword",
    "id": "0a1b2c3d",
    "name": "node-1",
    "machine": "6f1c2a3b-0d4e-4f50-8a61-72839405a6b7",
    "standby": SEED_PASSWORD,
    "earlier": [{"password": "earlier-password", "id": "0a1b2c3d"}],
    "made_under": "node-1",
    "derived": False,
    "disowned": ["orig"],
}


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def stored(request):
    return request.param


@pytest.fixture
def its_tpm(stored, node):
    with Swtpm() as tpm:
        tpm.cut_power()
        shutil.copy(stored / "tpm2-00.permall", tpm.state)
        tpm.start()
        node.env.update(tpm.env)
        yield tpm


def test_a_record_opens_whole_and_is_not_rewritten(stored, node):
    node.write(RECORDS[0], (stored / "identity.json").read_bytes())
    assert node.ensure().json["action"] == "restored"
    assert node.path(RECORDS[0]).read_bytes() == (stored / "identity.json").read_bytes()
    assert WHOLE.items() <= node.record(RECORDS[1]).items()


def test_an_export_opens_whole(stored, node):
    node.ok("import", stored / "export.json")
    assert {**WHOLE, "disowned": []}.items() <= node.record().items()


@pytest.mark.slow
def test_an_nv_index_opens(node, its_tpm):
    node.configure(stores=[{"type": "tpm-nv"}])
    assert node.ensure().json["action"] == "restored"
    assert (node.password, node.read(ID)) == (WHOLE["password"], WHOLE["id"])


@pytest.mark.slow
def test_the_same_tpm_gives_the_same_password(stored, node, its_tpm):
    node.ok("forget", "--yes")  # Its NV index has a record, which would come first.
    node.configure(stores=[])
    node.ensure()
    assert node.password == (stored / "tpm-password").read_text().strip()


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["clevis", "systemd-creds"])
def test_sealed_seeds_and_records_open(stored, node, its_tpm, tool):
    need_root()
    need_programs(tool)
    node.write(SEED, (stored / f"seed.{tool}").read_bytes())
    node.ensure()
    assert node.password == SEED_PASSWORD
    node.wipe()
    node.write(RECORDS[0], (stored / f"identity.{tool}").read_bytes())
    node.ensure()
    assert WHOLE.items() <= node.record(RECORDS[1]).items()


@pytest.mark.parametrize("file", ["efi-variable.1", "0.3.0/efi-variable"])
def test_a_uefi_variable_opens_whole_and_is_not_rewritten(node, file):
    variable = node.write(VARIABLE, (STORED / file).read_bytes())
    before = variable.stat().st_mtime_ns
    node.configure(keep_in_firmware=True)
    assert node.ensure().json["action"] == "restored"
    assert WHOLE.items() <= node.record().items()
    assert variable.stat().st_mtime_ns == before


def test_a_records_optional_fields_open_and_it_counts_as_joined(node):
    stored = (STORED / "0.3.0/renamed-stopgap.json").read_bytes()
    node.write(RECORDS[0], stored)
    node.set_hostname("node-2.lan")
    assert node.ensure().json["node_name"] == "node-2"
    whole = json.loads(stored)["identity"]
    assert node.password == whole["password"]
    assert node.record(RECORDS[1])["renamed_from"] == whole["renamed_from"]


def test_a_report_opens_whole():
    text = (STORED / "0.3.0/report.json").read_text().strip()
    assert annotation_text(parse_report(text)) == text


def test_the_copies_of_lent_secrets_open_whole():
    stored = base64.b64encode((STORED / "lent.1.json").read_bytes()).decode()
    entries = lending._decode(stored)
    assert ([str(copy.name) for copy in entries.copies], entries.servers) == (
        ["node-1.node-password.rke2"],
        {"cp-1"},
    )
    assert lending._encode(entries) == stored
