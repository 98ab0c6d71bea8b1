{{- define "ais.rules.services" -}}
- apiGroups: [ascend-inference.dev]
  resources: [ascendinferenceservices, ascendinferencegateways]
  verbs: [get, list, watch]
# Finalizers are needed to set blockOwnerDeletion on what a service owns.
- apiGroups: [ascend-inference.dev]
  resources:
    - ascendinferenceservices/status
    - ascendinferenceservices/finalizers
    - ascendinferencegateways/status
    - ascendinferencegateways/finalizers
  verbs: [update]
- apiGroups: [ascend-inference.dev]
  resources: [ascendinferenceroles/status]
  verbs: [patch]
# The kinds that a service owns. Each router gets a Role to list and watch its namespace's pods.
{{- range $group, $resources := dict
  "" (list "pods" "configmaps" "services" "serviceaccounts")
  "apps" (list "controllerrevisions" "deployments")
  "ascend-inference.dev" (list "ascendinferenceroles")
  "gateway.networking.k8s.io" (list "httproutes")
  "networking.k8s.io" (list "networkpolicies")
  "policy" (list "poddisruptionbudgets")
  "rbac.authorization.k8s.io" (list "roles" "rolebindings")
  "scheduling.volcano.sh" (list "podgroups")
}}
- apiGroups: [{{ $group | quote }}]
  resources: {{ toJson $resources }}
  verbs: [get, list, watch, create, patch, delete]
{{- end }}
# The operator makes a key for each service's engines. It can read, list and change no Secret.
- {apiGroups: [""], resources: [secrets], verbs: [create]}
# The revisions that earlier releases stored cannot be patched.
- {apiGroups: [apps], resources: [controllerrevisions], verbs: [update]}
# Only a pod's events say why its volumes do not mount.
- {apiGroups: [""], resources: [events], verbs: [create, list]}
# A model cache's claim is checked before the download.
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
# The end of a failed engine's log is kept, and a download's progress is read.
- {apiGroups: [""], resources: [pods/log], verbs: [get]}
# Engines get limits only where a quota asks for them.
- {apiGroups: [""], resources: [resourcequotas], verbs: [list]}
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
