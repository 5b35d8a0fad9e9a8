# Prometheus rules for kvhaul. docs/metrics.md explains the metrics.
groups:
  # These need only the /metrics of vLLM or SGLang.
  - name: kvhaul-engines
    rules:
      - alert: KvhaulRecomputing
        expr: >
          sum by (instance, reason) (rate({__name__=~"(vllm|sglang):kvhaul_recomputed_total", reason!="no_params"}[5m]))
          / on (instance) group_left
          sum by (instance) (rate({__name__=~"(vllm|sglang):kvhaul_transfers_total", op="pull"}[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} computes prompts again, as {{ $labels.reason }}. Its log has the cause."}
      - alert: KvhaulNoHandovers
        expr: >
          sum by (instance) (rate({__name__=~"(vllm|sglang):kvhaul_recomputed_total", reason="no_params"}[10m])) > 0
          and sum by (instance) (rate({__name__=~"(vllm|sglang):kvhaul_transfers_total", op="pull"}[10m])) == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "No request reaches the decoder {{ $labels.instance }} with kv_transfer_params. Check the router."}
      - alert: KvhaulHandoversFailing
        expr: >
          sum by (instance, code) (rate({__name__=~"(vllm|sglang):kvhaul_failures_total", op="pull", code!~"cancelled|abandoned"}[5m]))
          / on (instance) group_left
          sum by (instance) (rate({__name__=~"(vllm|sglang):kvhaul_transfers_total", op="pull"}[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Pulls on {{ $labels.instance }} fail as {{ $labels.code }}."}
      - alert: KvhaulHandoversSlow
        expr: >
          histogram_quantile(0.9,
          sum by (instance, le) (rate({__name__=~"(vllm|sglang):kvhaul_transfer_seconds_bucket", op="pull"}[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One pull in ten on {{ $labels.instance }} takes over 5 s. Its log says where the time goes."}
      - alert: KvhaulWithoutRDMA
        expr: sum by (instance) (rate({__name__=~"(vllm|sglang):kvhaul_pulls_without_rdma_total"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has RDMA, and pulls over tcp. `kvhaul status` says why."}
      - alert: KvhaulBytesDamaged
        expr: sum by (instance, code) (increase({__name__=~"(vllm|sglang):kvhaul_failures_total", code=~"unfenced|corrupt"}[1h])) > 0
        labels: {severity: critical}
        annotations: {summary: "A pull on {{ $labels.instance }} ended as {{ $labels.code }}."}

  # These are for sidecars whose own `metrics` port is scraped, and are silent without it.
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
