{{- if (.Values.autoRepair).enabled }}
{{- $repair := .Values.autoRepair }}
{{- $maxDown := dig "maxDown" "40%" $repair -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "nodepw-agent.repairName" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "nodepw-agent.repairLabels" . | nindent 4 }}
spec:
  # Each pod acts once for an outage, so two could delete the Secret of the node's successor.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "nodepw-agent.repairSelector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "nodepw-agent.repairSelector" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations: {{- .Values.podAnnotations | default dict | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "nodepw-agent.repairName" . | quote }}
      automountServiceAccountToken: true
      enableServiceLinks: false
      # It reaches the API server by address. The cluster's DNS may be down with the workers.
      dnsPolicy: Default
      {{- range $key := list "imagePullSecrets" "priorityClassName" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      nodeSelector: {kubernetes.io/os: linux}
      # On a worker, it could go down with the very node that it should let back in.
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference:
                matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
      # Not every taint: the pod must leave a node that is down or drained.
      tolerations:
        - {key: CriticalAddonsOnly, operator: Exists}
        - {key: node-role.kubernetes.io/control-plane, operator: Exists}
        - {key: node-role.kubernetes.io/master, operator: Exists}
        - {key: node-role.kubernetes.io/etcd, operator: Exists}
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        {{- with $repair.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      containers:
        - name: repair
          {{- include "nodepw-agent.container" . | nindent 10 }}
          command: [/nodepw-agent/bin/python, -I, -S, -B, /nodepw-agent/start.py, nodepw-agent]
          args:
            - cluster
            - repair
            - --watch
            - --yes
            - --down-for={{ $repair.downFor | default "10m" }}
            - --max-down={{ kindIs "string" $maxDown | ternary $maxDown (int64 $maxDown) }}
            {{- with $repair.selector }}
            - {{ include "nodepw-agent.argument" (print "--selector=" .) }}
            {{- end }}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext: {{- include "nodepw-agent.unprivileged" . | nindent 12 }}
{{- end }}
