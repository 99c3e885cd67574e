{{- if (.Values.autoRepair).enabled }}
{{- $repair := .Values.autoRepair }}
{{- $maxDown := dig "maxDown" "" $repair }}
{{- $python := list "/nodepw-agent/bin/python" "-I" "-S" "-B" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "nodepw-agent.repairName" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "nodepw-agent.repairLabels" . | nindent 4 }}
spec:
  replicas: 1
  # `Recreate` would wait for ever for an old pod on a dead node. Two pods at once do no harm.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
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
      {{- /* The defaults are here too, for an upgrade that reuses an earlier release's values. */}}
      nodeSelector: {{ $repair.nodeSelector | default (dict "kubernetes.io/os" "linux") | toJson }}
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
          command: {{ concat $python (list "/nodepw-agent/start.py" "nodepw-agent") | toJson }}
          args:
            - cluster
            - repair
            - --watch
            - --ready-file=/run/repair/ready
            {{- if not $repair.dryRun }}
            - --yes
            {{- end }}
            - --down-for={{ $repair.downFor | default "10m" }}
            {{- if ne (toString $maxDown) "" }}
            - --max-down={{ kindIs "string" $maxDown | ternary $maxDown (int64 $maxDown) }}
            {{- end }}
            {{- with $repair.selector }}
            - {{ include "nodepw-agent.argument" (print "--selector=" .) }}
            {{- end }}
          readinessProbe:
            exec:
              command: {{ concat $python (list "-c" "import os; os._exit(not os.path.exists('/run/repair/ready'))") | toJson }}
            periodSeconds: 10
            timeoutSeconds: 10
          volumeMounts: [{name: run, mountPath: /run/repair}]
          resources: {{ $repair.resources | default (fromYaml "{requests: {cpu: 10m, memory: 64Mi}, limits: {memory: 256Mi}}") | toJson }}
          securityContext: {{- include "nodepw-agent.unprivileged" . | nindent 12 }}
      volumes: [{name: run, emptyDir: {medium: Memory, sizeLimit: 1Mi}}]
{{- end }}
