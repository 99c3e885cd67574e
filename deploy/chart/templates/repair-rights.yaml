{{- if (.Values.autoRepair).enabled }}
{{- $policies := "admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy" }}
{{- if not (.Capabilities.APIVersions.Has $policies) }}
{{- fail (print
  "autoRepair needs ValidatingAdmissionPolicy, which came with Kubernetes 1.30, and this cluster does not offer it. "
  "Without a policy, the right to delete password Secrets is the right to read and delete every Secret in kube-system. "
  "Upgrade the cluster, or run `nodepw-agent cluster repair --down-for 10m` by hand. "
  "`helm template` does not ask the cluster: if yours has such policies, add --api-versions " $policies) }}
{{- end }}
{{- $account := include "nodepw-agent.repairName" . }}
{{- $name := include "nodepw-agent.repairClusterName" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "nodepw-agent.repairLabels" . | nindent 4 }}
automountServiceAccountToken: false
---
# RBAC cannot match the end of a name, and a dry-run delete can return a Secret's data.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name | quote }}
  labels: {{- include "nodepw-agent.repairLabels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: kube-system}
    resourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        resources: [secrets]
        operations: [CREATE, DELETE]
  matchConditions:
    - name: is-auto-repair
      expression: >-
        has(request.userInfo.username) &&
        request.userInfo.username == {{ printf "system:serviceaccount:%s:%s" .Release.Namespace $account | quote }}
  validations:
    - expression: >-
        (request.operation == "DELETE" ? oldObject : object).metadata.name.matches("[.]node-password[.](rke2|k3s)$")
      reason: Forbidden
      message: autoRepair may touch no Secret but a node's password Secret
    - expression: request.operation == "DELETE" || request.dryRun
      reason: Forbidden
      message: autoRepair may create a Secret only as a dry run
    - expression: >-
        request.operation != "DELETE" ||
        !has(request.options.propagationPolicy) && !has(request.options.orphanDependents)
      reason: Forbidden
      message: autoRepair may not delete a Secret in a way that returns its data
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name | quote }}
  labels: {{- include "nodepw-agent.repairLabels" . | nindent 4 }}
spec:
  policyName: {{ $name | quote }}
  validationActions: [Deny]
{{- /* The events of Nodes live in `default`. */}}
{{- range $grant := list
  (dict "kind" "ClusterRole" "resource" "nodes" "verbs" (list "list" "watch"))
  (dict "kind" "Role" "namespace" "kube-system" "resource" "secrets" "verbs" (list "create" "delete"))
  (dict "kind" "Role" "namespace" "default" "resource" "events" "verbs" (list "create")) }}
{{- $metadata := pick $grant "namespace" | merge (dict "name" $name "labels" (include "nodepw-agent.repairLabels" $ | fromYaml)) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $grant.kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [{{ $grant.resource }}]
    verbs: {{ toJson $grant.verbs }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $grant.kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $grant.kind }}
  name: {{ $name | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ $account | quote }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
{{- end }}
