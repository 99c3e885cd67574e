{{- if .Values.prometheusRule.enabled -}}
{{- $deployment := printf "namespace=%q,deployment=%q" .Release.Namespace (include "nodepw-agent.repairName" .) }}
{{- $file := .Files.Get "files/alerts.yaml" | replace `deployment="nodepw-agent-repair"` $deployment | fromYaml }}
{{- $wanted := dict
  "nodepw-agent" (and .Values.report.enabled (eq (include "nodepw-agent.task" .) "install"))
  "nodepw-agent-repair" (.Values.autoRepair).enabled }}
{{- $groups := list }}
{{- range $file.groups }}
{{- if get $wanted .name }}{{ $groups = append $groups . }}{{ end }}
{{- end }}
{{- if $groups -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "nodepw-agent.fullname" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (deepCopy (.Values.prometheusRule.labels | default dict)) (include "nodepw-agent.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  groups: {{- toYaml $groups | nindent 4 }}
{{- end }}
{{- end }}
