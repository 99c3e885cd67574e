"""What every step of the build uses: paths, programs and templates."""

import os
import re
import shutil
import subprocess
from pathlib import Path

PACKAGING = Path(__file__).resolve().parents[1]
REPOSITORY = PACKAGING.parent
LICENCE = "Apache-2.0"
# OpenSSL reads its configuration from below this path, so it must be one that only root can create.
PREFIX = "/usr/lib/nodepw-agent"
# The date of every file that we ship, so that the same inputs give the same bytes.
EPOCH = int(os.environ.get("SOURCE_DATE_EPOCH", "1767225600"))
# Where `make parts` puts helm, for a machine that has none of its own.
_PARTS = Path(os.environ.get("NODEPW_TEST_PARTS", "/var/cache/nodepw-agent-parts"))


class BuildError(Exception):
    """Its message has the cause and the next step."""


def run(*argv: str | Path, cwd: Path | None = None, stdin: bytes = b"", **env: str) -> str:
    program = shutil.which(argv[0]) or shutil.which(argv[0], path=_PARTS / "fleet/bin")
    if not program:
        raise BuildError(
            f"{argv[0]} is not installed. docs/reference/releases.md lists the build's tools."
        )
    done = subprocess.run(
        [program, *argv[1:]],
        cwd=cwd,
        env={**os.environ, "LC_ALL": "C.UTF-8", "SOURCE_DATE_EPOCH": str(EPOCH), **env},
        input=stdin,
        capture_output=True,
    )
    if done.returncode:
        said = (done.stdout + done.stderr).decode(errors="replace").rstrip()
        raise BuildError(f"{Path(argv[0]).name} failed:\n{said}")
    return done.stdout.decode()


def template(name: str, **values: object) -> str:
    """A file from packaging/files, with each @NAME@ filled in."""
    text = (PACKAGING / "files" / name).read_text(encoding="utf-8")
    return re.sub(r"@([A-Z_]+)@", lambda match: str(values[match[1].lower()]), text)


def write(path: Path, content: str | bytes, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    path.chmod(mode)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def files_below(top: Path) -> list[Path]:
    return sorted(path for path in top.rglob("*") if path.is_file())


def kib_on_disk(top: Path) -> int:
    """As if each file and directory took whole blocks of 4 KiB."""
    sizes = (path.stat().st_size if path.is_file() else 1 for path in top.rglob("*"))
    return sum(4 * -(-size // 4096) for size in sizes)
