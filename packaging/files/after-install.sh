#!/bin/sh
# Save the identity of a node that has joined already. Nothing here restarts a unit or fails the package.

# The caller's PATH may lack the system's own directories.
PATH=${PATH:+$PATH:}/usr/bin:/bin
# With DPKG_ROOT, dpkg runs this on the build host instead of inside the image.
[ -z "${DPKG_ROOT:-}" ] || exit 0
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
fi
timeout -k 5 120 /usr/bin/nodepw-agent install --save-only </dev/null ||
    echo "nodepw-agent: the identity is not saved yet. For the cause, run: nodepw-agent status" >&2
exit 0
