{{- if .Values.webhook.enabled }}
{{- $name := printf "%s-webhook" (include "ais.name" .) -}}
{{- $bundle := "" -}}
{{- with .Values.webhook.existingSecret -}}
{{- $bundle = $.Values.webhook.caBundle | default "" | b64enc -}}
{{- if not (or $bundle $.Values.webhook.annotations) -}}
{{- $bundle = dig "data" "ca.crt" "" (lookup "v1" "Secret" $.Release.Namespace .) -}}
{{- if not $bundle -}}
{{- fail (printf "webhook.existingSecret: no ca.crt can be read from Secret %s/%s. Set webhook.caBundle to its authority, or have that injected through webhook.annotations." $.Release.Namespace .) -}}
{{- end -}}
{{- end -}}
{{- else -}}
{{- if .Values.webhook.caBundle -}}
{{- fail "webhook.caBundle is the authority of webhook.existingSecret. Set both, or neither." -}}
{{- end -}}
{{- /* Made once, and kept across upgrades. */ -}}
{{- $tls := (lookup "v1" "Secret" .Release.Namespace $name).data -}}
{{- if not $tls -}}
{{- $authority := genCA $name 3650 -}}
{{- $pair := genSignedCert $name nil (list (printf "%s.%s.svc" $name .Release.Namespace)) 3650 $authority -}}
{{- $tls = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key) -}}
{{- end -}}
{{- $bundle = get $tls "ca.crt" }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "ais.labels" . | nindent 4 }}
data: {{- toYaml $tls | nindent 2 }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "ais.labels" . | nindent 4 }}
spec:
  selector: {{- include "ais.selector" . | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: {{ include "ais.clusterName" . }}
  labels: {{- include "ais.labels" . | nindent 4 }}
  {{- with .Values.webhook.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
webhooks:
  - name: admission.ascend-inference.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: {{ .Values.webhook.failurePolicy }}
    timeoutSeconds: 10
    clientConfig:
      {{- with $bundle }}
      caBundle: {{ . }}
      {{- end }}
      service: {name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}, path: /validate}
    {{- with .Values.watchNamespaces }}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
    {{- end }}
    rules:
      - apiGroups: [ascend-inference.dev]
        apiVersions: [v1alpha1]
        resources: [ascendinferenceservices, ascendinferencegateways]
        operations: [CREATE, UPDATE]
{{- end }}
