# Scales the roles of a service named "chat" on its routers' metrics. Its manifest must leave
# out both roles' replicas. Needs KEDA, and the chart's monitoring.podMonitors.
# The queries sum first: averaging first would count a replaced router beside its successor.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: chat-prefill
spec:
  scaleTargetRef: {apiVersion: ascend-inference.dev/v1alpha1, kind: AscendInferenceRole, name: chat-prefill}
  minReplicaCount: 1
  maxReplicaCount: 4
  advanced:
    horizontalPodAutoscalerConfig:
      # Loading weights again is slow, so capacity is given up slowly.
      behavior: {scaleDown: {stabilizationWindowSeconds: 1800}}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        # Requests waiting for their first token, for each prefill instance.
        query: avg_over_time(sum(ais_router_queue_depth{namespace="default", ais_name="chat"})[2m:15s])
        threshold: "8"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: chat-decode
spec:
  scaleTargetRef: {apiVersion: ascend-inference.dev/v1alpha1, kind: AscendInferenceRole, name: chat-decode}
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {scaleDown: {stabilizationWindowSeconds: 1800}}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        # Running streams, for each decode instance.
        query: avg_over_time(sum(ais_router_requests_in_flight{namespace="default", ais_name="chat", role="decode"})[2m:15s])
        threshold: "200"
