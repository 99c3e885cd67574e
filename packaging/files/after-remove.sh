#!/bin/sh
# The stores stay, on a purge too: only `nodepw-agent forget` deletes a password.

# The caller's PATH may lack the system's own directories.
PATH=${PATH:+$PATH:}/usr/bin:/bin
if [ -z "${DPKG_ROOT:-}" ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
fi
exit 0
