groups:
  - name: ascend-inference
    rules:
      - alert: AscendOperatorHasNoLeader
        expr: (max(ais_operator_leader) or vector(0)) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No operator replica is acting, so nothing is repaired or scaled.
      - alert: AscendServiceNotReady
        expr: ais_service_condition{condition="Ready", reason!~"Suspended|ScaledToZero|Starting|Inspecting"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.ais_namespace }}/{{ $labels.ais_name }} serves nothing: {{ $labels.reason }}."
      - alert: AscendServiceEditNotAccepted
        expr: ais_service_condition{condition="Accepted"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The spec of {{ $labels.ais_namespace }}/{{ $labels.ais_name }} is not in force: {{ $labels.reason }}."
      - alert: AscendServiceStalled
        expr: ais_service_condition{condition="Progressing", reason="Stalled"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "An instance of {{ $labels.ais_namespace }}/{{ $labels.ais_name }} cannot become ready."
      - alert: AscendInstanceRestartingOften
        expr: increase(ais_instance_restarts_total[1h]) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.ais_instance }} of {{ $labels.ais_namespace }}/{{ $labels.ais_name }} keeps restarting."
      - alert: AscendRouterErrors
        expr: >-
          sum by (namespace, ais_name) (rate(ais_router_requests_total{code=~"5.."}[5m]))
          / sum by (namespace, ais_name) (rate(ais_router_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "More than 5% of requests to {{ $labels.namespace }}/{{ $labels.ais_name }} fail."
