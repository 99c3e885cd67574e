{{- if include "nodepw-agent.task" . }}
{{- $config := deepCopy (.Values.config | default dict) }}
{{- if .Values.keepInFirmware }}
{{- $_ := set $config "keep-in-firmware" true }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "nodepw-agent.fullname" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "nodepw-agent.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "nodepw-agent.selector" . | nindent 6 }}
  {{- if eq .Values.updateStrategy.type "OnDelete" }}
  updateStrategy: {type: OnDelete}
  {{- else }}
  updateStrategy: {{- toYaml .Values.updateStrategy | nindent 4 }}
  {{- end }}
  template:
    metadata:
      labels: {{- merge (include "nodepw-agent.selector" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations: {{- merge (dict "kubectl.kubernetes.io/default-container" "install") (.Values.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "nodepw-agent.serviceAccountName" . | quote }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      # `install` enters the namespaces of the host's first process.
      hostPID: true
      hostNetwork: {{ .Values.hostNetwork | default false }}
      dnsPolicy: Default
      {{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "affinity" "tolerations" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      initContainers:
        - name: install
          {{- include "nodepw-agent.container" . | nindent 10 }}
          resources: {{- .Values.resources | default dict | toYaml | nindent 12 }}
          # The settings are in the pod and not in a ConfigMap, so that a change is rolled out.
          args:
            - {{ include "nodepw-agent.task" . }}
            {{- with .Values.unit }}
            - {{ include "nodepw-agent.argument" (print "--unit=" .) }}
            {{- end }}
            {{- with .Values.programDirectory }}
            - {{ include "nodepw-agent.argument" (print "--directory=" .) }}
            {{- end }}
            {{- if not .Values.removeHook }}
            - {{ .Values.report.enabled | ternary "--report" "--no-report" }}
            {{- else if .Values.purge }}
            - --purge
            {{- end }}
            {{- if or .Values.purge (not .Values.removeHook) }}
            - {{ include "nodepw-agent.argument" (print "--config=" (toJson $config)) }}
            {{- end }}
          securityContext:
            privileged: true
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
      containers:
        # A DaemonSet's pod may not end. This container only sleeps.
        - name: idle
          {{- include "nodepw-agent.container" . | nindent 10 }}
          resources: {{- .Values.resources | default dict | toYaml | nindent 12 }}
          args: [idle]
          securityContext: {{- include "nodepw-agent.unprivileged" . | nindent 12 }}
{{- end }}
