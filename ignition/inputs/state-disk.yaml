stores:
  - type: dir
    path: /var/mnt/state/nodepw-agent
    mount: /var/mnt/state
