#cloud-boothook
#!/bin/sh
# Hooks nodepw-agent into the agent's unit, once for each instance.
grep -qsxF "id $INSTANCE_ID" /etc/systemd/system/.nodepw-agent-instance && exit
set -e
umask 022
put() { install -D -m "$1" /dev/null "$2"; cat >"$2"; }
put 0600 /etc/rancher/nodepw-agent/config.yaml.d/50-keep-in-firmware.yaml <<'NODEPW_END'
keep-in-firmware: true
NODEPW_END
put 0644 /etc/systemd/system/rke2-agent.service.d/90-nodepw-agent.conf <<'NODEPW_END'
# Keeps this node's password, id and name. Installed by nodepw-agent as a drop-in of the agent's unit.
[Unit]
Wants=nodepw-agent-heal@%N.service
[Service]
RuntimeDirectory=nodepw-agent.d/%N
EnvironmentFile=-/run/nodepw-agent.d/%N/node.env
ExecStartPre=/bin/sh -c 'export PATH="$PATH:/usr/local/bin:/usr/bin:/bin:/opt/bin"; timeout -k 5 300 /usr/local/bin/nodepw-agent ensure --unit %n || grep -qsa "[[:graph:]]" /etc/rancher/node/password /var/lib/rancher/rke2/agent/node-password.txt /var/lib/rancher/k3s/agent/node-password.txt'
NODEPW_END
put 0644 /etc/systemd/system/nodepw-agent-firmware.service <<'NODEPW_END'
# The kernel shows every UEFI variable to every user at each boot, and ours holds a password.
[Unit]
Description=Hide the node password in firmware from other users
DefaultDependencies=no
Before=sysinit.target
ConditionPathExists=/sys/firmware/efi/efivars/NodepwAgent-7c1f3a52-9b0e-4d6a-8f21-5e0c6b9d4a17
[Service]
Type=oneshot
SyslogIdentifier=nodepw-agent
TimeoutStartSec=20
ExecStart=/bin/sh -c 'f=/sys/firmware/efi/efivars/NodepwAgent-7c1f3a52-9b0e-4d6a-8f21-5e0c6b9d4a17; chattr -i $f || echo h $f - - - - -i | systemd-tmpfiles --create -; chmod 600 $f'
NODEPW_END
put 0644 /etc/systemd/system/sysinit.target.d/90-nodepw-agent.conf <<'NODEPW_END'
# Installed by nodepw-agent as a drop-in of sysinit.target.
[Unit]
Wants=nodepw-agent-firmware.service
NODEPW_END
put 0644 /etc/systemd/system/k3s-agent.service.d/90-nodepw-agent.conf </etc/systemd/system/rke2-agent.service.d/90-nodepw-agent.conf
put 0644 /etc/systemd/system/rke2-server.service.d/90-nodepw-agent.conf </etc/systemd/system/rke2-agent.service.d/90-nodepw-agent.conf
put 0644 /etc/systemd/system/k3s.service.d/90-nodepw-agent.conf </etc/systemd/system/rke2-agent.service.d/90-nodepw-agent.conf
systemctl daemon-reload
put 0600 /etc/rancher/nodepw-agent/fetch-bundle.sh <<'NODEPW_END'
test "$1" = --if-missing && test -x /usr/local/bin/nodepw-agent && exit
mkdir -p /usr/local/bin && rm -f /usr/local/bin/nodepw-agent.part && (curl -fsSLg --retry 2 --retry-connrefused -o /usr/local/bin/nodepw-agent.part http://127.0.0.1:1/b.run || wget -q -O /usr/local/bin/nodepw-agent.part http://127.0.0.1:1/b.run) && test "$(sha512sum </usr/local/bin/nodepw-agent.part | cut -c1-128)" = 543f39af1ae7a2382ed869cbd1ee1ac598a88eb4e213cd64487c54b5c37722c6207ee6db4fa7e2ed53064259a44115c6da7bbc8c068378bb52a25e7088eeebd6 && chmod 755 /usr/local/bin/nodepw-agent.part && sync && mv -f /usr/local/bin/nodepw-agent.part /usr/local/bin/nodepw-agent || (rm -f /usr/local/bin/nodepw-agent.part || true; echo 'nodepw-agent: the bundle was not fetched, or has the wrong hash' >&2; false) || exit
test -z "$1" || { /usr/local/bin/nodepw-agent install; } || true
NODEPW_END
if timeout 60 sh /etc/rancher/nodepw-agent/fetch-bundle.sh; then rm /etc/rancher/nodepw-agent/fetch-bundle.sh; else
echo 'nodepw-agent: the download will be tried again when the agent starts' >&2
put 0644 /etc/systemd/system/rke2-agent.service.d/10-nodepw-agent-fetch.conf <<'NODEPW_END'
# The hook cannot give a new node its password without the bundle, so each start tries to fetch it.
[Service]
ExecStartPre=-/bin/sh -c 'PATH=/usr/local/bin:/usr/bin:/bin; while test -e /etc/systemd/system/%n.d/90-nodepw-agent.conf -a -e /etc/rancher/nodepw-agent/fetch-bundle.sh && ! grep -qsa "[[:graph:]]" /etc/rancher/node/password /var/lib/rancher/*/agent/node-password.txt && ! timeout 600 sh /etc/rancher/nodepw-agent/fetch-bundle.sh --if-missing; do break; done'
NODEPW_END
put 0644 /etc/systemd/system/k3s-agent.service.d/10-nodepw-agent-fetch.conf </etc/systemd/system/rke2-agent.service.d/10-nodepw-agent-fetch.conf
put 0644 /etc/systemd/system/rke2-server.service.d/10-nodepw-agent-fetch.conf </etc/systemd/system/rke2-agent.service.d/10-nodepw-agent-fetch.conf
put 0644 /etc/systemd/system/k3s.service.d/10-nodepw-agent-fetch.conf </etc/systemd/system/rke2-agent.service.d/10-nodepw-agent-fetch.conf
systemctl daemon-reload
fi
cloud-init-per instance nodepw-agent-gate true || true
/usr/local/bin/nodepw-agent install || true
sync
echo "id $INSTANCE_ID" >/etc/systemd/system/.nodepw-agent-instance
