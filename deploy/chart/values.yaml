image:
  # The name that the image gets when RKE2 or K3s imports it from agent/images.
  # If you pushed it to a registry, name it here.
  repository: localhost/nodepw-agent
  # Empty means the chart's appVersion.
  tag: ""
  # sha256:..., which then decides instead of the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Put the hook on each node. `false` leaves the DaemonSet out, for those who want autoRepair alone.
# It takes no hook off a node: removeHook does that.
installHook: true

# nodepw-agent's configuration, as in /etc/rancher/nodepw-agent/config.yaml. A key that a host's
# own files set keeps the host's value. Put no secret here: whoever can read pods can read it.
config: {}

# `true` also keeps the identity in the TPM, or else in a UEFI variable, so that it survives a re-image.
# `false` writes no setting, which means `auto`: firmware is written only where no directory
# outlasts a reboot. To forbid even that, put `keep-in-firmware: false` in `config`.
keepInFirmware: false

report:
  # Each node writes its state to its own Node, for `nodepw-agent cluster status` and the alerts.
  enabled: true

# The systemd unit to hook. Empty means those of RKE2 and K3s. For OKD: kubelet.service
unit: ""

# The host directory for the program. Empty means the first that is writable and survives a reboot,
# of /usr/local/bin, /opt/bin, /var/lib/rancher/nodepw-agent-bin and /var/lib/nodepw-agent-bin.
programDirectory: ""

# Take the hook, the reports, the program and the chart's configuration off each node.
# Passwords and their saved copies stay. `helm uninstall` alone leaves the nodes as they are.
removeHook: false
# With removeHook, also delete each node's saved copies, in firmware too. The live password stays.
purge: false

# Lend the name of an agent that stays down to a new machine, and take it back if the old one returns.
# While a name is lent, any holder of the join token can take it. Needs Kubernetes 1.30 or later.
autoRepair:
  enabled: false
  # Only log what it would do.
  dryRun: false
  # How long a Node must have been down: 90s, 10m or 1h.
  downFor: 10m
  # A label selector for the Nodes, such as `pool=workers`. Empty means every agent.
  selector: ""
  # Lend no name while more of the selected agents are down and have their Secret: a share, such as
  # 40%, or a count. One is always allowed. Empty means no limit.
  maxDown: ""
  # Its pod prefers a server, and tolerates the usual taints of RKE2's and K3s's. Add your own here.
  tolerations: []
  nodeSelector:
    kubernetes.io/os: linux
  resources:
    requests:
      cpu: 10m
      memory: 64Mi
    limits:
      memory: 256Mi

prometheusRule:
  # Needs the Prometheus operator, and kube-state-metrics.
  enabled: false
  # Labels that your Prometheus selects its rules by, such as `release: kube-prometheus-stack`.
  labels: {}

# Servers and tainted nodes have a password too.
tolerations:
  - operator: Exists
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
priorityClassName: system-node-critical

# For the DaemonSet's two containers.
# Keep a memory limit at 256Mi or more: the first one unpacks the program.
resources:
  requests:
    cpu: 1m
    memory: 16Mi

# One node at a time, so that a bad value or a broken image stops at the first. A node that
# reboots meanwhile gets the change all the same, and refuses it in the same way.
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    maxUnavailable: 1

# The pod makes no connection. On the host's network it needs no CNI and takes no pod address.
hostNetwork: true

serviceAccount:
  # The DaemonSet's. It is given no rights, and its token is not mounted. autoRepair has its own.
  create: true
  name: ""

podAnnotations: {}
podLabels: {}
nameOverride: ""
fullnameOverride: ""
