{{- define "ais.name" -}}
{{- if contains "ascend-operator" .Release.Name -}}
{{- .Release.Name | trunc 50 | trimSuffix "-" -}}
{{- else -}}
{{- printf "%s-ascend-operator" .Release.Name | trunc 50 | trimSuffix "-" -}}
{{- end -}}
{{- end -}}

{{/* For objects outside the release's namespace. */}}
{{- define "ais.clusterName" -}}
{{ include "ais.name" . }}.{{ .Release.Namespace }}
{{- end -}}

{{- define "ais.selector" -}}
app.kubernetes.io/name: ascend-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "ais.labels" -}}
{{ include "ais.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Takes the root context and an image. */}}
{{- define "ais.image" -}}
{{- $registry := (first .).Values.imageRegistry | trimSuffix "/" -}}
{{- if $registry }}{{ $registry }}/{{ end }}{{ last . }}
{{- end -}}

{{/* What the operator reads as its site settings. */}}
{{- define "ais.site" -}}
{{- $images := dict -}}
{{- range $chip, $image := .Values.runtimeImages -}}
{{- $_ := set $images $chip (include "ais.image" (list $ $image)) -}}
{{- end -}}
{{- $site := pick .Values "imagePullSecrets" "scheduler" "pools" "hubCaBundle" "huggingFaceEndpoint" "modelScopeEndpoint" "networkPolicy" "enginePeers" -}}
{{- $_ := set $site "operatorImage" (include "ais.image" (list . .Values.operatorImage)) -}}
{{- $_ := set $site "operatorNamespace" .Release.Namespace -}}
{{- $_ := set $site "runtimeImages" $images -}}
{{- toPrettyJson $site -}}
{{- end -}}

{{/* A role and its binding to the operator. Takes root, name, rules, and a namespace or "". */}}
{{- define "ais.grant" -}}
{{- $kind := ternary "Role" "ClusterRole" (ne .namespace "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "ais.labels" .root | nindent 4 }}
rules: {{- include .rules .root | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "ais.labels" .root | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ .name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "ais.name" .root }}, namespace: {{ .root.Release.Namespace | quote }}}
{{- end -}}
