{{- if and .Values.serviceAccount.create (include "nodepw-agent.task" .) -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "nodepw-agent.serviceAccountName" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "nodepw-agent.labels" . | nindent 4 }}
automountServiceAccountToken: false
{{- end }}
