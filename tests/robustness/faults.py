"""strace's view of a command's file calls, and faults injected into them."""

import re
from collections import Counter
from typing import NamedTuple

_CALLS = "write,fsync,rename,renameat,renameat2,mkdir,mkdirat,unlink,unlinkat"


class Call(NamedTuple):
    name: str
    number: int  # Among the process's calls of that name.
    paths: list[str]

    def killed(self):
        return self._injecting("signal=KILL")

    def failing(self):
        """The program treats all errors alike, so each call gets one that is likely there."""
        return self._injecting("error=ENOSPC" if self.name == "write" else "error=EIO")

    def _injecting(self, fault):
        injection = f"inject={self.name}:{fault}:when={self.number}"
        return ("strace", "-o", "/dev/null", "-e", f"trace={self.name}", "-e", injection)


def tracing(file):
    return ("strace", "-y", "-o", file, "-e", f"trace={_CALLS}")


def calls_under(root, file):
    counts, calls = Counter(), []
    for line in file.read_text().splitlines():
        if match := re.match(r"(\w+)\(", line):
            counts[match[1]] += 1
            if paths := re.findall(rf'[<"]{re.escape(str(root))}([^>"]*)[>"]', line):
                calls.append(Call(match[1], counts[match[1]], paths))
    return calls
