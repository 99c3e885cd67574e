{{- define "nodepw-agent.fullname" -}}
{{- $name := .Values.nameOverride | default .Chart.Name }}
{{- $joined := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) }}
{{- .Values.fullnameOverride | default $joined | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* The name is fixed, because `cluster repair --from-node` finds the image by it. */}}
{{- define "nodepw-agent.selector" -}}
app.kubernetes.io/name: nodepw-agent
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "nodepw-agent.labels" -}}
{{ include "nodepw-agent.selector" . }}
{{ include "nodepw-agent.releaseLabels" . }}
{{- end }}

{{- define "nodepw-agent.releaseLabels" -}}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" | trunc 63 | quote }}
{{- end }}

{{/*
What the DaemonSet does: install, remove, or nothing if there is to be none.
`helm upgrade --reuse-values` leaves out each value that the earlier release did not have.
*/}}
{{- define "nodepw-agent.task" -}}
{{- if .Values.removeHook }}remove
{{- else if .Values.purge }}
{{- fail "purge works only together with removeHook. Set removeHook=true as well, or purge=false." }}
{{- else if ne (toString .Values.installHook) "false" }}install
{{- end }}
{{- end }}

{{- define "nodepw-agent.repairName" -}}
{{ include "nodepw-agent.fullname" . | trunc 56 | trimSuffix "-" }}-repair
{{- end }}

{{/* For objects outside the release's namespace, where another release may have the same name. */}}
{{- define "nodepw-agent.repairClusterName" -}}
{{ include "nodepw-agent.repairName" . }}.{{ .Release.Namespace }}
{{- end }}

{{/* Another name than the DaemonSet's, whose selector must not match this pod. */}}
{{- define "nodepw-agent.repairSelector" -}}
app.kubernetes.io/name: nodepw-agent-repair
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "nodepw-agent.repairLabels" -}}
{{ include "nodepw-agent.repairSelector" . }}
{{ include "nodepw-agent.releaseLabels" . }}
{{- end }}

{{- define "nodepw-agent.serviceAccountName" -}}
{{- $fallback := .Values.serviceAccount.create | ternary (include "nodepw-agent.fullname" .) "default" }}
{{- .Values.serviceAccount.name | default $fallback }}
{{- end }}

{{- define "nodepw-agent.image" -}}
{{- $image := .Values.image }}
{{- printf "%s:%s" $image.repository ($image.tag | default .Chart.AppVersion) }}
{{- with $image.digest }}@{{ . }}{{ end }}
{{- end }}

{{/* What every container has. */}}
{{- define "nodepw-agent.container" -}}
image: {{ include "nodepw-agent.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy | default "IfNotPresent" }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "nodepw-agent.unprivileged" -}}
# The DaemonSet's pod sees the host's processes, so the user is one that none of them has.
runAsUser: 60917
runAsGroup: 60917
runAsNonRoot: true
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* The kubelet expands $(NAME) in arguments, and reads $$ as a plain $. */}}
{{- define "nodepw-agent.argument" -}}
{{ . | replace "$" "$$" | toJson }}
{{- end }}
