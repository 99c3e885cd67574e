{{- if (.Values.autoRepair).enabled }}
{{- if semverCompare "<1.30.0-0" .Capabilities.KubeVersion.Version }}
{{- fail (print
  "autoRepair needs ValidatingAdmissionPolicy, which came with Kubernetes 1.30, and this is " .Capabilities.KubeVersion.Version ". "
  "Without a policy, the right to delete password Secrets is the right to read and delete every Secret in kube-system. "
  "Upgrade the cluster, or run `nodepw-agent cluster repair --down-for 10m` by hand. "
  "`helm template` does not ask the cluster: give it --kube-version.") }}
{{- end }}
{{- $account := include "nodepw-agent.repairName" . }}
{{- $name := include "nodepw-agent.repairClusterName" . }}
{{- $labels := include "nodepw-agent.repairLabels" . | fromYaml }}
{{- $ledger := "nodepw-agent-lent" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
automountServiceAccountToken: false
{{- /*
The policy is there twice. Helm creates roles before policies, so one copy is a hook: it comes
first, and if it cannot be created, nothing else is. Helm deletes a hook in order to replace it, so
the other copy is an ordinary object, which holds meanwhile.
*/}}
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade,pre-rollback" }}
{{- range $metadata := list
  (dict "name" $name "labels" $labels)
  (dict "name" (print $name ".first") "labels" $labels "annotations" $hook) }}
---
# RBAC cannot match the end of a name, and a dry-run delete returns a Secret's data.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: kube-system}
    resourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        resources: [secrets]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: is-auto-repair
      expression: >-
        has(request.userInfo.username) &&
        request.userInfo.username == {{ printf "system:serviceaccount:%s:%s" $.Release.Namespace $account | quote }}
  variables:
    - name: isDelete
      expression: request.operation == "DELETE"
    - name: name
      expression: "(variables.isDelete ? oldObject : object).metadata.name"
    - name: isOwn
      expression: variables.name == {{ quote $ledger }}
  validations:
    - expression: variables.isOwn || variables.name.matches("[.]node-password[.](rke2|k3s)$")
      reason: Forbidden
      message: autoRepair may touch no Secret but its own and nodes' password Secrets
    # By a Secret's type or annotations, a controller may fill it with a token or another's data.
    - expression: >-
        variables.isDelete || !has(object.metadata.annotations) && (variables.isOwn
          ? object.type == "Opaque"
          : object.type in ["rke2.cattle.io/node-password", "k3s.cattle.io/node-password"] &&
            has(object.data) && object.data.size() == 1 && "hash" in object.data)
      reason: Forbidden
      message: autoRepair may write no Secret of another type, with other keys or with annotations
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  policyName: {{ $metadata.name | quote }}
  validationActions: [Deny]
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- dict "name" (print $name ".secrets") "labels" $labels | toYaml | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create, delete]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, update], resourceNames: [{{ $ledger }}]}
  # This grants nothing, since the role is bound only in a namespace, and policies are in none. But
  # nobody may create a role with rights that they lack. So whoever may not create the policy does
  # not create this role either, even with `kubectl apply`, which goes on after an error.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    verbs: [create]
    resourceNames: [{{ quote $name }}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- dict "name" $name "labels" $labels | toYaml | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- dict "name" $name "namespace" "default" "labels" $labels | toYaml | nindent 2 }}
rules:
  # The Events of Nodes live in `default`.
  - {apiGroups: [""], resources: [events], verbs: [create]}
{{- range $grant := list
  (dict "binding" "ClusterRoleBinding" "role" "ClusterRole" "name" $name)
  (dict "binding" "RoleBinding" "role" "ClusterRole" "name" (print $name ".secrets") "namespace" "kube-system")
  (dict "binding" "RoleBinding" "role" "Role" "name" $name "namespace" "default") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $grant.binding }}
metadata: {{- pick $grant "name" "namespace" | merge (dict "labels" $labels) | toYaml | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $grant.role }}
  name: {{ $grant.name | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ $account | quote }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
{{- end }}
