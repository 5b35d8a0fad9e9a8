# Prometheus rules for kvhaul. docs/metrics.md explains the metrics.
groups:
  - name: kvhaul
    rules:
      - alert: KvhaulDataAtRisk
        expr: increase(kvhaul_requests_total{code=~"unfenced|corrupt"}[1h]) > 0
        labels: {severity: critical}
        annotations: {summary: "A request on {{ $labels.instance }} ended as {{ $labels.code }}."}
      - alert: KvhaulPullsFailing
        expr: >
          sum by (instance) (rate(kvhaul_requests_total{op="pull", status="failed", code!="cancelled"}[5m]))
          / sum by (instance) (rate(kvhaul_requests_total{op="pull"}[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Over 5% of the pulls on {{ $labels.instance }} fail."}
      - alert: KvhaulPluginCrashing
        expr: increase(kvhaul_plugin_crashes_total[10m]) > 2
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.transport }} plugin on {{ $labels.instance }} keeps crashing."}
      - alert: KvhaulPluginDown
        expr: kvhaul_plugin_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.transport }} plugin on {{ $labels.instance }} cannot start."}
      - alert: KvhaulFallback
        expr: rate(kvhaul_bypassed_reads_total[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Pulls on {{ $labels.instance }} go round {{ $labels.transport }}. `kvhaul status` says why."}
      - alert: KvhaulLeasesExpiring
        expr: rate(kvhaul_leases_expired_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Offers on {{ $labels.instance }} run out before they are read."}
      - alert: KvhaulReloadRefused
        expr: kvhaul_reload_refused == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has refused its config. `kvhaul status` says why."}
