"""A seed computed inside the TPM."""

from nodepw_agent.findings import TRY_LATER
from nodepw_agent.host.root import Root
from nodepw_agent.host.tpm import TpmError, TpmUnusable, find_tpm, require_tpm, tpm_announced
from nodepw_agent.identity import SEED_SIZE, tpm_label
from nodepw_agent.seeds.base import Secret, SeedQuery, Skipped, unavailable

# A device that appears at the last moment still gets the time to answer.
_LEAST_SECONDS = 2.0


class TpmSource:
    def __init__(self, required: bool) -> None:
        self._required = required

    def present(self, root: Root) -> bool:
        return find_tpm(root) is not None or tpm_announced(root)

    def fetch(self, request: SeedQuery) -> Secret:
        root, deadline = request.root, request.deadline
        try:
            if not self._required and not find_tpm(root):
                self._await_device(request)
                deadline = deadline.at_least(_LEAST_SECONDS)
            seed = require_tpm(root).hmac(tpm_label(request.machine, request.generation), deadline)
            if len(seed) != SEED_SIZE:
                raise TpmError(f"tpm2_hmac printed {len(seed)} bytes")
        except TpmError as failure:
            if isinstance(failure, TpmUnusable) and not self._required:
                raise Skipped(
                    "tpm-skipped",
                    f"The TPM is not used as a seed: {failure}.",
                    "Mend that to survive re-imaging, or set `seed: {type: none}`.",
                    TRY_LATER,
                ) from None
            fix = "Check the TPM with: tpm2_getrandom --hex 8"
            raise unavailable(f"The TPM gave no seed: {failure}.", fix) from None
        return Secret(seed, "tpm", "the TPM")

    def _await_device(self, request: SeedQuery) -> None:
        while True:
            try:
                require_tpm(request.root)
            except TpmUnusable:
                raise
            except TpmError as absent:
                if not (request.patient and request.deadline.pause(0.1)):
                    raise TpmUnusable(f"the firmware announces one, but {absent}") from None
            else:
                return
