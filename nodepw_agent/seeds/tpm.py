"""A seed computed inside the TPM."""

from nodepw_agent.findings import TRY_LATER
from nodepw_agent.host.root import Root
from nodepw_agent.host.tpm import TpmError, TpmUnusable, require_tpm, seems_to_have_tpm
from nodepw_agent.identity import SEED_SIZE, tpm_label
from nodepw_agent.seeds.base import Secret, SeedQuery, Skipped, unavailable


class TpmSource:
    in_hardware, takes_name = True, False

    def __init__(self, required: bool) -> None:
        self._required = required

    def present(self, root: Root) -> bool:
        return seems_to_have_tpm(root)

    def fetch(self, request: SeedQuery) -> Secret:
        label = tpm_label(request.machine, request.generation)
        try:
            seed = require_tpm(request.root).hmac(label, request.deadline)
            if len(seed) != SEED_SIZE:
                raise TpmError(f"tpm2_hmac printed {len(seed)} bytes")
        except TpmError as failure:
            message = f"The TPM gave no seed: {failure}."
            if isinstance(failure, TpmUnusable) and not self._required:
                fix = "Mend that to survive re-imaging, or set `seed: {type: none}`."
                raise Skipped("tpm-skipped", message, fix, TRY_LATER) from None
            raise unavailable(message, "Check the TPM with: tpm2_getrandom --hex 8") from None
        return Secret(seed, "tpm", "the TPM")
