#cloud-config
bootcmd:
- - cloud-init-per
  - instance
  - nodepw-agent-gate
  - sh
  - '-c'
  - 'for d in /run/systemd/system/rke2-agent.service.d /run/systemd/system/k3s-agent.service.d /run/systemd/system/rke2-server.service.d /run/systemd/system/k3s.service.d; do mkdir -p "$d" && printf "%s\n" ''# Holds back an agent that has no password until cloud-init has put the hook in place.'' ''[Service]'' ''ExecStartPre=/bin/grep -qsa [[:graph:]] /etc/rancher/node/password /var/lib/rancher/rke2/agent/node-password.txt /var/lib/rancher/k3s/agent/node-password.txt'' >"$d/10-nodepw-agent-gate.conf"; done; systemctl daemon-reload'
write_files:
- path: /etc/rancher/nodepw-agent/config.yaml.d/50-keep-in-firmware.yaml
  owner: 'root:root'
  permissions: '0600'
  content: |
    keep-in-firmware: true
- path: /etc/systemd/system/rke2-agent.service.d/90-nodepw-agent.conf
  owner: 'root:root'
  permissions: '0644'
  content: &nodepw-agent-1 |
    # Keeps this node's password, id and name. Installed by nodepw-agent as a drop-in of the agent's unit.
    [Unit]
    Wants=nodepw-agent-heal@%N.service
    [Service]
    RuntimeDirectory=nodepw-agent.d/%N
    EnvironmentFile=-/run/nodepw-agent.d/%N/node.env
    ExecStartPre=/bin/sh -c 'export PATH="$PATH:/usr/local/bin:/usr/bin:/bin:/opt/bin"; timeout -k 5 300 /usr/local/bin/nodepw-agent ensure --unit %n || grep -qsa "[[:graph:]]" /etc/rancher/node/password /var/lib/rancher/rke2/agent/node-password.txt /var/lib/rancher/k3s/agent/node-password.txt'
- path: /etc/systemd/system/nodepw-agent-firmware.service
  owner: 'root:root'
  permissions: '0644'
  content: |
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
- path: /etc/systemd/system/sysinit.target.d/90-nodepw-agent.conf
  owner: 'root:root'
  permissions: '0644'
  content: |
    # Installed by nodepw-agent as a drop-in of sysinit.target.
    [Unit]
    Wants=nodepw-agent-firmware.service
- path: /etc/systemd/system/k3s-agent.service.d/90-nodepw-agent.conf
  owner: 'root:root'
  permissions: '0644'
  content: *nodepw-agent-1
- path: /etc/systemd/system/rke2-server.service.d/90-nodepw-agent.conf
  owner: 'root:root'
  permissions: '0644'
  content: *nodepw-agent-1
- path: /etc/systemd/system/k3s.service.d/90-nodepw-agent.conf
  owner: 'root:root'
  permissions: '0644'
  content: *nodepw-agent-1
runcmd:
- 'mkdir -p /usr/local/bin && rm -f /usr/local/bin/nodepw-agent.part && (curl -fsSLg --retry 10 --retry-connrefused -o /usr/local/bin/nodepw-agent.part http://127.0.0.1:1/b.run || wget -q -O /usr/local/bin/nodepw-agent.part http://127.0.0.1:1/b.run) && test "$(sha512sum </usr/local/bin/nodepw-agent.part | cut -c1-128)" = 543f39af1ae7a2382ed869cbd1ee1ac598a88eb4e213cd64487c54b5c37722c6207ee6db4fa7e2ed53064259a44115c6da7bbc8c068378bb52a25e7088eeebd6 && chmod 755 /usr/local/bin/nodepw-agent.part && sync && mv -f /usr/local/bin/nodepw-agent.part /usr/local/bin/nodepw-agent || (rm -f /usr/local/bin/nodepw-agent.part || true; echo ''nodepw-agent: the bundle was not fetched, or has the wrong hash'' >&2; false)'
- 'for d in /run/systemd/system/rke2-agent.service.d /run/systemd/system/k3s-agent.service.d /run/systemd/system/rke2-server.service.d /run/systemd/system/k3s.service.d; do rm -f "$d/10-nodepw-agent-gate.conf"; done'
- 'systemctl daemon-reload'
- '/usr/local/bin/nodepw-agent install'
