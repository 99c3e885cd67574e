{{- if .Values.prometheusRule.enabled -}}
{{- $alerts := .Files.Get "files/alerts.yaml" | fromYaml }}
{{- $expectsReports := and .Values.report.enabled (eq (include "nodepw-agent.task" .) "install") }}
{{- range $group := $alerts.groups }}
{{- range $rule := $group.rules }}
{{- if and (eq $rule.alert "NodeIdentityNotReported") (not $expectsReports) }}
{{- $_ := set $group "rules" (without $group.rules $rule) }}
{{- end }}
{{- end }}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "nodepw-agent.fullname" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (deepCopy (.Values.prometheusRule.labels | default dict)) (include "nodepw-agent.labels" . | fromYaml) | toYaml | nindent 4 }}
spec: {{- toYaml $alerts | nindent 2 }}
{{- end }}
