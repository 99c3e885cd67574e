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
          # The settings are in the pod and not in a ConfigMap. A node that reboots while a bad
          # change is held up at another node must run with the settings that it had before.
          args:
            - {{ .Values.removeHook | default false | ternary "remove" "install" }}
            {{- with .Values.unit }}
            - {{ include "nodepw-agent.argument" (print "--unit=" .) }}
            {{- end }}
            {{- with .Values.programDirectory }}
            - {{ include "nodepw-agent.argument" (print "--directory=" .) }}
            {{- end }}
            {{- if not .Values.removeHook }}
            - {{ .Values.report.enabled | ternary "--report" "--no-report" }}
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
          args: [idle]
          securityContext:
            # The host's processes are visible here, so the user is one that none of them has.
            runAsUser: 60917
            runAsGroup: 60917
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
