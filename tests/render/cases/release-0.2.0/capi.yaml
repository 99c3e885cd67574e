kind: RKE2ConfigTemplate
spec:
  template:
    spec:
      files:
      - path: /etc/rancher/nodepw-agent/config.yaml
        owner: 'root:root'
        permissions: '0600'
        content: |
          seed:
            type: auto
      - path: /etc/rancher/nodepw-agent/config.yaml.d/50-keep-in-firmware.yaml
        owner: 'root:root'
        permissions: '0600'
        content: |
          keep-in-firmware: true
      - path: /etc/systemd/system/rke2-agent.service.d/90-nodepw-agent.conf
        owner: 'root:root'
        permissions: '0644'
        content: |
          # Keeps this node's password, id and name. Installed by nodepw-agent as a drop-in of the agent's unit.
          [Unit]
          # No ordering: a refused agent never becomes active, and that is when healing is needed.
          Wants=nodepw-agent-heal@%N.service

          [Service]
          # This unit's own, and removed when it stops, so that a pinned name never goes stale.
          RuntimeDirectory=nodepw-agent.d/%N
          EnvironmentFile=-/run/nodepw-agent.d/%N/node.env
          # A node that has a password starts even if the hook is missing, crashes or hangs.
          # The usual directories are added because the unit's own PATH may lack them.
          ExecStartPre=/bin/sh -c 'export PATH="$PATH:/usr/local/bin:/usr/bin:/bin:/opt/bin"; timeout -k 5 300 /usr/local/bin/nodepw-agent ensure --unit %n || grep -qsa "[[:graph:]]" /etc/rancher/node/password /var/lib/rancher/rke2/agent/node-password.txt /var/lib/rancher/k3s/agent/node-password.txt'
      - path: /etc/systemd/system/nodepw-agent-heal@.service
        owner: 'root:root'
        permissions: '0644'
        content: |
          # Pulled in by the agent's drop-in. Finishes slow saves, and asks the server if there is need.
          [Unit]
          Description=Mend a refused node password for %i
          # Stops with the agent. It has no After=, since a refused agent never becomes active.
          PartOf=%i.service

          [Service]
          Type=simple
          ExecStart=/bin/sh -c 'PATH=$PATH:/opt/bin; exec /usr/local/bin/nodepw-agent check --heal --unattended --unit %i.service'
          # Being stopped with the agent is no failure.
          SuccessExitStatus=143

          # Not ProtectSystem=strict: stores may be anywhere, and /etc/rancher/node may be a symlink.
          # Not PrivateDevices (the TPM), nor ProtectHostname (it would freeze the host name).
          ProtectSystem=true
          ReadWritePaths=-/usr/local -/sys/firmware/efi/efivars
          ProtectHome=read-only
          PrivateTmp=yes
          NoNewPrivileges=yes
          # The second is for the UEFI variable, which the kernel marks immutable.
          CapabilityBoundingSet=CAP_DAC_OVERRIDE CAP_LINUX_IMMUTABLE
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
      - path: /etc/systemd/system/nodepw-agent-firmware.service
        owner: 'root:root'
        permissions: '0644'
        content: |
          # The kernel shows every UEFI variable to every user at each boot, and ours holds a password.
          # This needs neither the program nor a disk, so it can run before any other user's process does.
          [Unit]
          Description=Hide the node password in firmware from other users
          DefaultDependencies=no
          Before=sysinit.target
          ConditionPathExists=/sys/firmware/efi/efivars/NodepwAgent-7c1f3a52-9b0e-4d6a-8f21-5e0c6b9d4a17

          [Service]
          Type=oneshot
          TimeoutStartSec=20
          # The mode cannot change until the immutable flag is lifted. Neither step writes to the firmware.
          StandardInputText=h /sys/firmware/efi/efivars/NodepwAgent-7c1f3a52-9b0e-4d6a-8f21-5e0c6b9d4a17 - - - - -i
          StandardInputText=z /sys/firmware/efi/efivars/NodepwAgent-7c1f3a52-9b0e-4d6a-8f21-5e0c6b9d4a17 0600
          ExecStart=-systemd-tmpfiles --create -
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
        content: |
          # Keeps this node's password, id and name. Installed by nodepw-agent as a drop-in of the agent's unit.
          [Unit]
          # No ordering: a refused agent never becomes active, and that is when healing is needed.
          Wants=nodepw-agent-heal@%N.service

          [Service]
          # This unit's own, and removed when it stops, so that a pinned name never goes stale.
          RuntimeDirectory=nodepw-agent.d/%N
          EnvironmentFile=-/run/nodepw-agent.d/%N/node.env
          # A node that has a password starts even if the hook is missing, crashes or hangs.
          # The usual directories are added because the unit's own PATH may lack them.
          ExecStartPre=/bin/sh -c 'export PATH="$PATH:/usr/local/bin:/usr/bin:/bin:/opt/bin"; timeout -k 5 300 /usr/local/bin/nodepw-agent ensure --unit %n || grep -qsa "[[:graph:]]" /etc/rancher/node/password /var/lib/rancher/rke2/agent/node-password.txt /var/lib/rancher/k3s/agent/node-password.txt'
      - path: /etc/systemd/system/rke2-server.service.d/90-nodepw-agent.conf
        owner: 'root:root'
        permissions: '0644'
        content: |
          # Keeps this node's password, id and name. Installed by nodepw-agent as a drop-in of the agent's unit.
          [Unit]
          # No ordering: a refused agent never becomes active, and that is when healing is needed.
          Wants=nodepw-agent-heal@%N.service

          [Service]
          # This unit's own, and removed when it stops, so that a pinned name never goes stale.
          RuntimeDirectory=nodepw-agent.d/%N
          EnvironmentFile=-/run/nodepw-agent.d/%N/node.env
          # A node that has a password starts even if the hook is missing, crashes or hangs.
          # The usual directories are added because the unit's own PATH may lack them.
          ExecStartPre=/bin/sh -c 'export PATH="$PATH:/usr/local/bin:/usr/bin:/bin:/opt/bin"; timeout -k 5 300 /usr/local/bin/nodepw-agent ensure --unit %n || grep -qsa "[[:graph:]]" /etc/rancher/node/password /var/lib/rancher/rke2/agent/node-password.txt /var/lib/rancher/k3s/agent/node-password.txt'
      - path: /etc/systemd/system/k3s.service.d/90-nodepw-agent.conf
        owner: 'root:root'
        permissions: '0644'
        content: |
          # Keeps this node's password, id and name. Installed by nodepw-agent as a drop-in of the agent's unit.
          [Unit]
          # No ordering: a refused agent never becomes active, and that is when healing is needed.
          Wants=nodepw-agent-heal@%N.service

          [Service]
          # This unit's own, and removed when it stops, so that a pinned name never goes stale.
          RuntimeDirectory=nodepw-agent.d/%N
          EnvironmentFile=-/run/nodepw-agent.d/%N/node.env
          # A node that has a password starts even if the hook is missing, crashes or hangs.
          # The usual directories are added because the unit's own PATH may lack them.
          ExecStartPre=/bin/sh -c 'export PATH="$PATH:/usr/local/bin:/usr/bin:/bin:/opt/bin"; timeout -k 5 300 /usr/local/bin/nodepw-agent ensure --unit %n || grep -qsa "[[:graph:]]" /etc/rancher/node/password /var/lib/rancher/rke2/agent/node-password.txt /var/lib/rancher/k3s/agent/node-password.txt'
      - path: /etc/rancher/nodepw-agent/fetch-bundle.sh
        owner: 'root:root'
        permissions: '0600'
        content: |
          test "$1" = --if-missing && test -x /usr/local/bin/nodepw-agent && exit
          mkdir -p /usr/local/bin && rm -f /usr/local/bin/nodepw-agent.part && (curl -fsSLg --retry 2 --retry-connrefused -o /usr/local/bin/nodepw-agent.part http://127.0.0.1:1/b.run || wget -q -O /usr/local/bin/nodepw-agent.part http://127.0.0.1:1/b.run) && test "$(sha512sum </usr/local/bin/nodepw-agent.part | cut -c1-128)" = 543f39af1ae7a2382ed869cbd1ee1ac598a88eb4e213cd64487c54b5c37722c6207ee6db4fa7e2ed53064259a44115c6da7bbc8c068378bb52a25e7088eeebd6 && chmod 755 /usr/local/bin/nodepw-agent.part && sync && mv -f /usr/local/bin/nodepw-agent.part /usr/local/bin/nodepw-agent || (rm -f /usr/local/bin/nodepw-agent.part || true; echo 'nodepw-agent: the bundle was not fetched, or has the wrong hash' >&2; false)
      - path: /etc/systemd/system/rke2-agent.service.d/10-nodepw-agent-fetch.conf
        owner: 'root:root'
        permissions: '0644'
        content: |
          # The hook cannot give a new node its password without the bundle, so each start tries to fetch it.
          [Service]
          ExecStartPre=-/bin/sh -c 'PATH=/usr/local/bin:/usr/bin:/bin; while test -e /etc/systemd/system/%n.d/90-nodepw-agent.conf -a -e /etc/rancher/nodepw-agent/fetch-bundle.sh && ! grep -qsa "[[:graph:]]" /etc/rancher/node/password /var/lib/rancher/*/agent/node-password.txt && ! timeout 600 sh /etc/rancher/nodepw-agent/fetch-bundle.sh --if-missing; do sleep 10; done'
      - path: /etc/systemd/system/k3s-agent.service.d/10-nodepw-agent-fetch.conf
        owner: 'root:root'
        permissions: '0644'
        content: |
          # The hook cannot give a new node its password without the bundle, so each start tries to fetch it.
          [Service]
          ExecStartPre=-/bin/sh -c 'PATH=/usr/local/bin:/usr/bin:/bin; while test -e /etc/systemd/system/%n.d/90-nodepw-agent.conf -a -e /etc/rancher/nodepw-agent/fetch-bundle.sh && ! grep -qsa "[[:graph:]]" /etc/rancher/node/password /var/lib/rancher/*/agent/node-password.txt && ! timeout 600 sh /etc/rancher/nodepw-agent/fetch-bundle.sh --if-missing; do sleep 10; done'
      - path: /etc/systemd/system/rke2-server.service.d/10-nodepw-agent-fetch.conf
        owner: 'root:root'
        permissions: '0644'
        content: |
          # The hook cannot give a new node its password without the bundle, so each start tries to fetch it.
          [Service]
          ExecStartPre=-/bin/sh -c 'PATH=/usr/local/bin:/usr/bin:/bin; while test -e /etc/systemd/system/%n.d/90-nodepw-agent.conf -a -e /etc/rancher/nodepw-agent/fetch-bundle.sh && ! grep -qsa "[[:graph:]]" /etc/rancher/node/password /var/lib/rancher/*/agent/node-password.txt && ! timeout 600 sh /etc/rancher/nodepw-agent/fetch-bundle.sh --if-missing; do sleep 10; done'
      - path: /etc/systemd/system/k3s.service.d/10-nodepw-agent-fetch.conf
        owner: 'root:root'
        permissions: '0644'
        content: |
          # The hook cannot give a new node its password without the bundle, so each start tries to fetch it.
          [Service]
          ExecStartPre=-/bin/sh -c 'PATH=/usr/local/bin:/usr/bin:/bin; while test -e /etc/systemd/system/%n.d/90-nodepw-agent.conf -a -e /etc/rancher/nodepw-agent/fetch-bundle.sh && ! grep -qsa "[[:graph:]]" /etc/rancher/node/password /var/lib/rancher/*/agent/node-password.txt && ! timeout 600 sh /etc/rancher/nodepw-agent/fetch-bundle.sh --if-missing; do sleep 10; done'
      preRKE2Commands:
      - 'mkdir -p /usr/local/bin && rm -f /usr/local/bin/nodepw-agent.part && (curl -fsSLg --retry 5 --retry-connrefused -o /usr/local/bin/nodepw-agent.part http://127.0.0.1:1/b.run || wget -q -O /usr/local/bin/nodepw-agent.part http://127.0.0.1:1/b.run) && test "$(sha512sum </usr/local/bin/nodepw-agent.part | cut -c1-128)" = 543f39af1ae7a2382ed869cbd1ee1ac598a88eb4e213cd64487c54b5c37722c6207ee6db4fa7e2ed53064259a44115c6da7bbc8c068378bb52a25e7088eeebd6 && chmod 755 /usr/local/bin/nodepw-agent.part && sync && mv -f /usr/local/bin/nodepw-agent.part /usr/local/bin/nodepw-agent || (rm -f /usr/local/bin/nodepw-agent.part || true; echo ''nodepw-agent: the bundle was not fetched, or has the wrong hash'' >&2; true)'
      - 'systemctl daemon-reload'
      - '/usr/local/bin/nodepw-agent install --save-only || true'
