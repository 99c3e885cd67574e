#cloud-config
bootcmd:
- - cloud-init-per
  - instance
  - nodepw-agent-gate
  - sh
  - '-c'
  - 'for d in /run/systemd/system/k3s-agent.service.d; do mkdir -p "$d" && printf "%s\n" ''# Holds back an agent that has no password until cloud-init has put the hook in place.'' ''[Service]'' ''ExecStartPre=/bin/grep -qsa [[:graph:]] /etc/rancher/node/password'' >"$d/10-nodepw-agent-gate.conf"; done; systemctl daemon-reload'
write_files:
- path: /etc/systemd/system/k3s-agent.service.d/90-nodepw-agent.conf
  owner: 'root:root'
  permissions: '0644'
  content: |
    # Keeps this node's password, id and name. Installed by nodepw-agent as a drop-in of the agent's unit.
    [Unit]
    # No ordering: a refused agent never becomes active, and that is when healing is needed.
    Wants=nodepw-agent-heal@%N.service

    [Service]
    # Removed whenever the agent stops, so that a pinned name never goes stale.
    RuntimeDirectory=nodepw-agent
    EnvironmentFile=-/run/nodepw-agent/node.env
    # A node that has a password starts even if the hook is missing, crashes or hangs.
    ExecStartPre=/bin/sh -c 'timeout -k 5 300 /usr/local/bin/nodepw-agent ensure --unit %n || grep -qa "[[:graph:]]" /etc/rancher/node/password'
- path: /etc/systemd/system/nodepw-agent-heal@.service
  owner: 'root:root'
  permissions: '0644'
  content: |
    # Pulled in by the agent's drop-in. Ends at once unless the node knows more than one password.
    [Unit]
    Description=Mend a refused node password for %i
    # Stops with the agent. It has no After=, since a refused agent never becomes active.
    PartOf=%i.service

    [Service]
    Type=simple
    ExecStart=/bin/sh -c 'exec /usr/local/bin/nodepw-agent check --heal --unattended --unit %i.service'
    # Being stopped with the agent is no failure.
    SuccessExitStatus=143

    # Not ProtectSystem=strict: stores may be anywhere, and /etc/rancher/node may be a symlink.
    # Not PrivateDevices (the TPM), nor ProtectHostname (it would freeze the host name).
    ProtectSystem=true
    ReadWritePaths=-/usr/local
    ProtectHome=read-only
    PrivateTmp=yes
    NoNewPrivileges=yes
    CapabilityBoundingSet=CAP_DAC_OVERRIDE
    ProtectControlGroups=yes
    ProtectKernelLogs=yes
    ProtectKernelModules=yes
    ProtectKernelTunables=yes
    RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK
    RestrictNamespaces=yes
    RestrictRealtime=yes
    RestrictSUIDSGID=yes
    LockPersonality=yes
    SystemCallArchitectures=native
    SystemCallFilter=@system-service
    SystemCallErrorNumber=EPERM
runcmd:
- 'mkdir -p /usr/local/bin && rm -f /usr/local/bin/nodepw-agent.part && (curl -fsSLg --retry 10 --retry-connrefused -o /usr/local/bin/nodepw-agent.part http://127.0.0.1:1/b.run || wget -q -O /usr/local/bin/nodepw-agent.part http://127.0.0.1:1/b.run) && test "$(sha512sum </usr/local/bin/nodepw-agent.part | cut -c1-128)" = 543f39af1ae7a2382ed869cbd1ee1ac598a88eb4e213cd64487c54b5c37722c6207ee6db4fa7e2ed53064259a44115c6da7bbc8c068378bb52a25e7088eeebd6 && chmod 755 /usr/local/bin/nodepw-agent.part && sync && mv -f /usr/local/bin/nodepw-agent.part /usr/local/bin/nodepw-agent || (rm -f /usr/local/bin/nodepw-agent.part; echo ''nodepw-agent: the bundle was not fetched, or has the wrong hash'' >&2; false)'
- 'for d in /run/systemd/system/k3s-agent.service.d; do rm -f "$d/10-nodepw-agent-gate.conf"; done'
- 'systemctl daemon-reload'
- '/usr/local/bin/nodepw-agent install --save-only --unit k3s-agent.service'
