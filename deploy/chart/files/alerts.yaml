# Prometheus rules for the conditions that `nodepw-agent report` sets on each Node, and for autoRepair.
# The series come from kube-state-metrics. `max by` folds its replicas into one alert for each node.
groups:
  - name: nodepw-agent
    rules:
      - alert: NodePasswordRejected
        expr: max by (cluster, node) (kube_node_status_condition{condition="NodePasswordRejected",status="true"}) == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The server rejects the password of {{ $labels.node }}"
          description: >-
            {{ $labels.node }} keeps running, but will be locked out when its agent next starts.
            Do not reboot it. If it is the only machine with this name, run:
            nodepw-agent cluster repair {{ $labels.node }} --from-node --yes

      - alert: NodeIdentityLostOnReboot
        expr: max by (cluster, node) (kube_node_status_condition{condition="IdentityLostOnReboot",status="true"}) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "A reboot would lock {{ $labels.node }} out"
          description: >-
            {{ $labels.node }} would come back without its password or its name. Do not reboot it
            yet. Give it a store on a disk, and put the hook into what boots it. For the cause, run:
            nodepw-agent cluster status {{ $labels.node }}

      # The condition is true only where firmware or a seed is configured, and does not protect the node.
      - alert: NodeIdentityLostOnReimage
        expr: max by (cluster, node) (kube_node_status_condition{condition="IdentityLostOnReimage",status="true"}) == 1
        for: 1h
        labels:
          severity: info
        annotations:
          summary: "A re-image would lock {{ $labels.node }} out"
          description: >-
            {{ $labels.node }} is configured to keep its identity through a re-image, in firmware or
            by a seed, but would lose it. Do not re-image it yet. For the cause, run:
            nodepw-agent cluster status {{ $labels.node }}

      # Conditions stay on a Node when its reports stop, so this finds only nodes that never sent one.
      # Windows nodes cannot report. Leave this group out if reports are off, as the chart does.
      - alert: NodeIdentityNotReported
        expr: >-
          max by (cluster, node) (kube_node_status_condition{condition="Ready",status="true"}) == 1
          unless on (cluster, node) kube_node_status_condition{condition="IdentityLostOnReboot"}
          unless on (cluster, node) kube_node_info{os_image=~"(?i).*windows.*"}
        for: 2h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.node }} does not report whether it would survive a reboot"
          description: >-
            {{ $labels.node }} is Ready, but nodepw-agent has written no report to it, so it may have
            no hook. See that the chart's pod ran there:
            kubectl get pods -A -l app.kubernetes.io/name=nodepw-agent --field-selector spec.nodeName={{ $labels.node }}

  - name: nodepw-agent-repair
    rules:
      - alert: NodePasswordRepairNotReady
        expr: max by (cluster, namespace, deployment) (kube_deployment_status_replicas_available{deployment="nodepw-agent-repair"}) == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "autoRepair cannot do its work"
          description: >-
            Replaced nodes may stay refused, and a node that returns may not get its Secret back.
            If its pod is on a node that is down, restart the Deployment. Otherwise, for the cause, run:
            kubectl -n {{ $labels.namespace }} logs deployment/{{ $labels.deployment }}
