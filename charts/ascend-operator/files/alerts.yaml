# An alert's wait starts again whenever its labels change, so each keeps only those of its
# service: not the operator pod that reported it, nor a reason that may alternate.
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
        expr: >-
          max by (ais_namespace, ais_name)
          (ais_service_condition{condition="Ready", reason!~"Suspended|Asleep|ScaledToZero|Starting|Inspecting"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.ais_namespace }}/{{ $labels.ais_name }} serves nothing:
            {{ with printf "ais_service_condition{condition='Ready', ais_namespace=%q, ais_name=%q}"
            $labels.ais_namespace $labels.ais_name | query }}{{ first . | label "reason" }}{{ end }}.
      - alert: AscendServiceEditNotAccepted
        expr: max by (ais_namespace, ais_name) (ais_service_condition{condition="Accepted"}) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            The spec of {{ $labels.ais_namespace }}/{{ $labels.ais_name }} is not in force:
            {{ with printf "ais_service_condition{condition='Accepted', ais_namespace=%q, ais_name=%q}"
            $labels.ais_namespace $labels.ais_name | query }}{{ first . | label "reason" }}{{ end }}.
      - alert: AscendServiceStalled
        expr: max by (ais_namespace, ais_name) (ais_service_condition{condition="Progressing", reason="Stalled"}) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "An instance of {{ $labels.ais_namespace }}/{{ $labels.ais_name }} cannot become ready."
      - alert: AscendInstanceRestartingOften
        expr: increase(max by (ais_namespace, ais_name, ais_instance) (ais_instance_restarts_total)[1h:1m]) > 3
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
