"""Hashes and keys for the tests that use the API server."""

import hashlib
from pathlib import Path

import pytest

from nodepw_agent.cluster.secret_hash import SecretHash
from nodepw_agent.identity import derive_identity, derive_node_seed
from tests.support.node import vectors

ON_KUBERNETES = [pytest.mark.slow, pytest.mark.xdist_group("kubernetes")]
OLD, NEW, OTHER = (case["hash"] for case in vectors("hashes")[:3])
FLEET_KEY = bytes(range(32))


def fleet_key_file():
    Path("fleet.key").write_text(FLEET_KEY.hex())
    return "fleet.key"


def derived(base_name, generation=0):
    return derive_identity(derive_node_seed(FLEET_KEY, base_name, generation), "").password


def quick_hash(password):
    key = hashlib.scrypt(password.encode(), salt=b"saltsalt", n=2, r=1, p=1)
    return str(SecretHash(b"saltsalt", key, 1, 1, 1))


def saved_files():
    return sorted(Path().glob("*.node-password.*.json"))


def messages(result, code):
    return [each["message"] for each in result.json["findings"] if each["code"] == code]
