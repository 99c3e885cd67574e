"""Coverage-guided fuzzing of one parser, or of each in turn. Needs `pip install atheris`.

python -m tests.robustness.fuzz SECONDS [PARSER]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["nodepw_agent"]):
    from tests.robustness.parsers import PARSERS


def main(seconds, name=None):
    if name is None:
        runs = [[sys.executable, "-m", __spec__.name, seconds, each.__name__] for each in PARSERS]
        return max(subprocess.run(argv).returncode for argv in runs)
    parser = next(each for each in PARSERS if each.__name__ == name)
    corpus = Path(tempfile.mkdtemp(prefix=f"fuzz-{name}-"))
    for number, sample in enumerate(PARSERS[parser]):
        (corpus / str(number)).write_bytes(sample)
    limits = [f"-max_total_time={seconds}", "-timeout=5", f"-artifact_prefix={corpus}/"]
    atheris.Setup([sys.argv[0], str(corpus), *limits], parser)
    return atheris.Fuzz()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
