{{- define "ais.rules.services" -}}
- apiGroups: [ascend-inference.dev]
  resources: [ascendinferenceservices]
  verbs: [get, list, watch]
# Finalizers are needed to set blockOwnerDeletion on what a service owns.
- apiGroups: [ascend-inference.dev]
  resources: [ascendinferenceservices/status, ascendinferenceservices/finalizers]
  verbs: [update]
- apiGroups: [ascend-inference.dev]
  resources: [ascendinferenceroles]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [ascend-inference.dev]
  resources: [ascendinferenceroles/status]
  verbs: [patch]
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch, create, delete]
- apiGroups: [apps]
  resources: [controllerrevisions]
  verbs: [get, list, watch, create, delete]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
- apiGroups: [""]
  resources: [services, serviceaccounts]
  verbs: [get, list, watch, create, update]
- apiGroups: [apps]
  resources: [deployments]
  verbs: [get, list, watch, create, update]
# Each router may list and watch the pods of its namespace.
- apiGroups: [rbac.authorization.k8s.io]
  resources: [roles, rolebindings]
  verbs: [get, list, watch, create, update]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, list, watch, create, update, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, update, delete]
{{- $gangs := false }}
{{- range .Values.pools }}{{ if eq (.scheduler | default "") "volcano" }}{{ $gangs = true }}{{ end }}{{ end }}
{{- if $gangs }}
- apiGroups: [scheduling.volcano.sh]
  resources: [podgroups]
  verbs: [get, list, watch, create, delete]
{{- end }}
{{- end -}}

{{- define "ais.rules.lease" -}}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ include "ais.name" . }}]
  verbs: [get, update]
{{- end -}}

{{- define "ais.rules.nodes" -}}
- {apiGroups: [""], resources: [nodes], verbs: [list]}
{{- end -}}

{{- define "ais.rules.devices" -}}
- {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
{{- end -}}

{{- $name := include "ais.clusterName" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "ais.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "ais.labels" . | nindent 4 }}
{{- include "ais.grant" (dict "root" . "name" (print $name "-lease") "rules" "ais.rules.lease" "namespace" .Release.Namespace) }}
{{- range .Values.watchNamespaces | default (list "") }}
{{- include "ais.grant" (dict "root" $ "name" $name "rules" "ais.rules.services" "namespace" .) }}
{{- end }}
{{- if .Values.readNodes }}
{{- include "ais.grant" (dict "root" . "name" (print $name "-nodes") "rules" "ais.rules.nodes" "namespace" "") }}
{{- end }}
{{- with .Values.deviceReportsNamespace }}
{{- include "ais.grant" (dict "root" $ "name" (print $name "-devices") "rules" "ais.rules.devices" "namespace" .) }}
{{- end }}
