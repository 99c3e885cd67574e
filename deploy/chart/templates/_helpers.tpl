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
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" | trunc 63 | quote }}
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

{{/* What the two containers share. */}}
{{- define "nodepw-agent.container" -}}
image: {{ include "nodepw-agent.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy | default "IfNotPresent" }}
terminationMessagePolicy: FallbackToLogsOnError
{{- with .Values.resources }}
resources: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* The kubelet expands $(NAME) in arguments, and reads $$ as a plain $. */}}
{{- define "nodepw-agent.argument" -}}
{{ . | replace "$" "$$" | toJson }}
{{- end }}
