{{- if .Values.prometheusRule.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "nodepw-agent.fullname" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (deepCopy (.Values.prometheusRule.labels | default dict)) (include "nodepw-agent.labels" . | fromYaml) | toYaml | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
