"""Sealing a seed file."""

import json
import os

from nodepw_agent import sealing
from nodepw_agent.findings import Finding, Problem, info, usage
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.host.text import write_argument
from nodepw_agent.sealing import clevis, creds
from nodepw_agent.sealing.base import Sealer, pcr_finding
from nodepw_agent.seeds.base import CREDENTIAL_NAME, read_seed_argument
from nodepw_agent.seeds.encoding import format_seed

_SEAL_SECONDS = 120


def choose_sealer(tool: str | None, key: str | None, pin: str | None, config: str | None) -> Sealer:
    for_clevis = pin is not None or config is not None
    tool = tool or (clevis.TOOL if for_clevis else creds.TOOL)
    try:
        if tool == creds.TOOL and not for_clevis and (key or "auto") in creds.KEYS:
            return creds.CredsSealer(key or "auto")
        if tool == clevis.TOOL and key is None and (pin or "tpm2") in clevis.PINS:
            settings = json.loads(config or "{}")
            if not isinstance(settings, dict):
                raise ValueError("--config must be a JSON object")
            return clevis.ClevisSealer(pin or "tpm2", settings)
        cause = "these options do not go together"
    except (json.JSONDecodeError, RecursionError):
        cause = "--config is not JSON"
    except ValueError as failure:
        cause = str(failure)
    fix = (
        f"Use --with systemd-creds [--key {'|'.join(creds.KEYS)}], "
        f"or --with clevis [--pin {'|'.join(clevis.PINS)}] [--config JSON]."
    )
    raise usage(f"Cannot seal: {cause}.", fix)


def seal_file(root: Root, path: str, sealer: Sealer, output: str, force: bool) -> list[Finding]:
    is_other_file = output != "-" and os.path.realpath(output) != os.path.realpath(path)
    if is_other_file and not force and os.path.isfile(output) and os.path.getsize(output):
        fix = "Name another file, or replace it with --force."
        raise Problem("file-exists", f"{output} exists, and may hold another seed.", fix)
    secret = format_seed(read_seed_argument(path, root))
    try:
        sealed = sealing.seal(root, sealer, secret, CREDENTIAL_NAME, Deadline(_SEAL_SECONDS))
    except sealing.SealError as failure:
        message = f"{path} was not sealed, and is unchanged: {failure}."
        raise Problem("seal-failed", message, "Check the tool, and its TPM or server.") from None
    write_argument(output, sealed)
    seal = sealing.seal_of(sealed)
    if seal and seal.bound_to_pcrs:
        return [pcr_finding("The result")]
    if seal and seal.uses_host_key:
        message = "The result needs a key on this host's disk, which a re-image would destroy."
        return [info("reimage-unprotected", message, "To outlast that, seal to a TPM or to Tang.")]
    return []
