{{- $name := include "ais.name" . -}}
{{- define "ais.monitoringMetadata" -}}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "ais.labels" . | nindent 2 }}
  {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end -}}
{{- if .Values.monitoring.podMonitors }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  {{- include "ais.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "ais.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
{{- range $part, $ports := dict "routers" "admin" "engines" "(http|afd)(-[0-9]+)?" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}-{{ $part }}
  {{- include "ais.monitoringMetadata" $ | nindent 2 }}
spec:
  namespaceSelector: {{ ternary (dict "any" true) (dict "matchNames" $.Values.watchNamespaces) (empty $.Values.watchNamespaces) | toJson }}
  selector:
    matchExpressions:
      - key: ascend-inference.dev/role
        operator: In
        values: {{ ternary (list "router" "gateway") (list "prefill" "decode" "ffn") (eq $part "routers") | toJson }}
  podMetricsEndpoints:
    # An engine pod has one port for each of its ranks.
    - relabelings:
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_container_port_name]
          regex: {{ $ports | quote }}
        - sourceLabels: [__meta_kubernetes_pod_label_ascend_inference_dev_service]
          targetLabel: ais_name
        - sourceLabels: [__meta_kubernetes_pod_label_ascend_inference_dev_gateway]
          targetLabel: ais_gateway
        - sourceLabels: [__meta_kubernetes_pod_label_ascend_inference_dev_role]
          targetLabel: ais_role
{{- end }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  {{- include "ais.monitoringMetadata" . | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  {{- include "ais.monitoringMetadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  ascend-inference.json: {{ .Files.Get "files/dashboard.json" | quote }}
  ascend-inference-gateways.json: {{ .Files.Get "files/gateway-dashboard.json" | quote }}
{{- end }}
