"""For each parser, what must hold for any bytes. Property tests and the fuzzer share these."""

import base64
from contextlib import suppress

from nodepw_agent import tables
from nodepw_agent.agent import flags, live, names, unit_syntax
from nodepw_agent.cluster.hashes import parse_hash
from nodepw_agent.config import parse_settings
from nodepw_agent.findings import Problem
from nodepw_agent.host import mounts, yamltree
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Identity, Record, from_bytes
from nodepw_agent.node.observe import setup_from
from nodepw_agent.render.capi import render_capi
from nodepw_agent.render.cloud_init import render_cloud_init
from nodepw_agent.render.ignition import render_butane, render_ignition
from nodepw_agent.render.payload import Payload
from nodepw_agent.server.client import parse_token
from nodepw_agent.stores import nv_record, record, sealing
from nodepw_agent.stores.seeds import format_seed, parse_seed
from tests.support.node import SEED_TEXT, vectors
from tests.support.pki import kubelet_certificate

_RECORD = Record("password", "id", "name", "machine", 3, "next", (Identity("old", "id"),))


def stored_record(data):
    for codec in (record, nv_record):
        with suppress(record.Damaged, record.Newer):
            parsed = codec.decode(data)
            assert codec.decode(codec.encode(parsed)) == parsed


def seed(data):
    sealing.seal_of(data)
    with suppress(Problem):
        parsed = parse_seed(data, "seed")
        assert len(parsed) == 32 and parse_seed(format_seed(parsed), "seed") == parsed


def token(data):
    try:
        parsed = parse_token(from_bytes(data))
    except UnicodeError:
        raise
    except ValueError:
        return
    assert parsed.secret and parsed.authorization.decode("ascii").isprintable()


def secret_hash(data):
    with suppress(Problem):
        parsed = parse_hash(from_bytes(data))
        assert parse_hash(str(parsed)) == parsed


def unit_file(data):
    for _, value in unit_syntax.service_settings(from_bytes(data)):
        words = unit_syntax.split_words(unit_syntax.expand_specifiers(value, {"n": "unit"}))
        with suppress(flags.Refused):
            flags.final_values(
                flags.parse_flags(unit_syntax.expand_variables(words, {"A": value})[2:])
            )


def environment_file(data):
    assert all(key.isidentifier() for key in unit_syntax.parse_environment(from_bytes(data)))


def mount_table(data):
    table = mounts.parse_mount_table(from_bytes(data))
    found = mounts.mount_holding("/var/lib/x", table)
    assert found is None or mounts.is_within("/var/lib/x", found.point)
    assert all(point.startswith("/") for point in mounts.fstab_points(from_bytes(data)))


def configuration(data):
    with suppress(Problem):
        assert 1 <= setup_from(Root(), parse_settings([("file", data)])).settings.timeout <= 280
    with suppress(yamltree.YamlError):
        for document in yamltree.documents(data):
            flags.as_argument(document)


def node_list(data):
    with suppress(Problem):
        parsed = tables.parse_inventory(data, "file")
        assert all(map(names.is_valid, parsed)) and len(set(parsed)) == len(parsed)


def kubelet_name(data):
    framed = b"-----BEGIN CERTIFICATE-----\n%s\n-----END CERTIFICATE-----" % base64.b64encode(data)
    for pem in (data, framed):
        try:
            live.node_name_in(pem)
        except ValueError as refusal:
            assert str(refusal).startswith("it")


def base_file(data):
    for render in (render_butane, render_ignition, render_cloud_init, render_capi):
        with suppress(Problem):
            assert render(Payload({}, ("kubelet.service",)), data).encode()


# Each parser, with valid inputs to start from.
PARSERS = {
    stored_record: [record.encode(_RECORD), nv_record.encode(_RECORD)],
    seed: [
        SEED_TEXT.encode(),
        base64.b64encode(bytes(range(32))),
        base64.b64encode(bytes.fromhex("0c7cc07b117645919c4b0bea08bc20fe") + bytes(200)),
        base64.urlsafe_b64encode(b'{"alg":"dir","clevis":{"pin":"sss","sss":{"t":1,"jwe":["a"]}}}')
        + b"..a.b."
        + b"c" * 22,
    ],
    token: [b"K10" + b"a" * 64 + b"::server:secret", b"abcdef.0123456789abcdef"],
    secret_hash: [vectors("hashes")[0]["hash"].encode()],
    unit_file: [
        b"[Service]\nExecStart=k3s agent \\\n '--node-name' \"a\\x41\\u00e9\" $A ${A} %n -t x\n"
    ],
    environment_file: [b'# c\nA=\'b\' "c\\""\nB=d\\\ne \n'],
    mount_table: [
        b"1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 0:2 / /var\\040 ro shared:1 - tmpfs t a=b\n"
    ],
    configuration: [
        b"stores:\n- &a {type: dir, path: /a, seal: "
        b"{with: clevis, pin: sss, config: {t: 1, pins: {a: [b]}}}}\n"
        b"- {type: tpm-nv, index: 0x1800100}\n"
        b"seed: {type: command, argv: [a], generation: 1}\ntimeout: 5\n",
        b"a: [0x1F, 1e3, 0123, .5, yes, !!str a, ~]",
        b"stores: [{type: efi}]\n",
        b"stores:\n  - type: dir\n    path: /a\n  - {type: efi}\nseed:\n  type: tpm\n",
        b'{"stores": [{"type": "efi"}], "heal": true}',
        b"# c\na: b:c#d\ne+:\n  - 'f g'\n\n  - \"h\"\ni:\nj:\n- /k=l\n",
        b'{\n  "a": "[",\n  "b": [\n    "true",\n    true\n  ],\n  "c": []\n}\n',
    ],
    node_list: [b"# rack\na\nb.c # d\r\n"],
    kubelet_name: [kubelet_certificate("a").der],
    base_file: [
        b"variant: fcos\nversion: 1.4.0\nkind: RKE2Config\n"
        b"spec: {files: [a]}\nruncmd: &a [!t b]\nc: *a\n",
        b'{"ignition": {"version": "3.0.0"}, "systemd": {"units": [{"name": "kubelet.service"}]}}',
    ],
}
