#!/bin/sh
# The stores stay, on a purge too: only `nodepw-agent forget` deletes a password.
if [ -z "${DPKG_ROOT:-}" ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
fi
exit 0
