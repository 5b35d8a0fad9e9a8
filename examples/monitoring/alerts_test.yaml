rule_files: [alerts.yaml]
tests:
  - name: a healthy host, whose peers are out of shm's reach and whose plugin is upgraded often
    interval: 1m
    input_series:
      - {series: 'kvhaul_requests_total{op="pull", status="ok"}', values: 0+100x30}
      - {series: 'kvhaul_requests_total{op="pull", status="failed", code="cancelled"}', values: 0+50x30}
      - {series: 'kvhaul_requests_total{op="pull", status="failed", code="corrupt"}', values: 0x30}
      - {series: 'kvhaul_bypassed_reads_total{transport="shm"}', values: 0x30}
      - {series: 'kvhaul_plugin_restarts_total{transport="tcp"}', values: 0+1x30}
      - {series: 'kvhaul_plugin_crashes_total{transport="tcp"}', values: 0x30}
      - {series: 'kvhaul_plugin_ready{transport="tcp"}', values: 1x30}
      - {series: kvhaul_leases_expired_total, values: 0x30}
      - {series: kvhaul_reload_refused, values: 0x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}

  - name: a host on which everything is wrong
    interval: 1m
    input_series:
      - {series: 'kvhaul_requests_total{op="pull", status="ok"}', values: 0+100x30}
      - {series: 'kvhaul_requests_total{op="pull", status="failed", code="stalled"}', values: 0+10x30}
      - {series: 'kvhaul_requests_total{op="pull", status="failed", code="corrupt"}', values: 0x10 1x20}
      - {series: 'kvhaul_bypassed_reads_total{transport="nixl"}', values: 0+100x30}
      - {series: 'kvhaul_plugin_crashes_total{transport="tcp"}', values: 0+1x30}
      - {series: 'kvhaul_plugin_ready{transport="nixl"}', values: 0x30}
      - {series: kvhaul_leases_expired_total, values: 0+1x30}
      - {series: kvhaul_reload_refused, values: 1x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="KvhaulDataAtRisk"}', value: 1}
          - {labels: '{alertname="KvhaulPullsFailing"}', value: 1}
          - {labels: '{alertname="KvhaulPluginCrashing"}', value: 1}
          - {labels: '{alertname="KvhaulPluginDown"}', value: 1}
          - {labels: '{alertname="KvhaulFallback"}', value: 1}
          - {labels: '{alertname="KvhaulLeasesExpiring"}', value: 1}
          - {labels: '{alertname="KvhaulReloadRefused"}', value: 1}

  - name: a healthy decoder, whose users abort and whose router keeps short prompts from the prefill servers
    interval: 1m
    input_series:
      - {series: 'vllm:kvhaul_transfers_total{instance="d", op="pull"}', values: 0+100x30}
      - {series: 'vllm:kvhaul_recomputed_total{instance="d", reason="no_params"}', values: 0+300x30}
      - {series: 'vllm:kvhaul_recomputed_total{instance="d", reason="preempted"}', values: 0+1x30}
      - {series: 'vllm:kvhaul_failures_total{instance="d", op="pull", code="cancelled"}', values: 0+50x30}
      - {series: 'vllm:kvhaul_failures_total{instance="d", op="pull", code="corrupt"}', values: 0x30}
      - {series: 'vllm:kvhaul_pulls_without_rdma_total{instance="d"}', values: 0x30}
      - {series: 'vllm:kvhaul_transfer_seconds_bucket{instance="d", op="pull", le="1"}', values: 0+95x30}
      - {series: 'vllm:kvhaul_transfer_seconds_bucket{instance="d", op="pull", le="+Inf"}', values: 0+100x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}

  - name: a decoder that pulls nothing
    interval: 1m
    input_series:
      - {series: 'vllm:kvhaul_transfers_total{instance="d", op="pull"}', values: 0x30}
      - {series: 'vllm:kvhaul_recomputed_total{instance="d", reason="wrong_role"}', values: 0+10x30}
      - {series: 'vllm:kvhaul_recomputed_total{instance="d", reason="no_params"}', values: 0+10x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="KvhaulRecomputing"}', value: 1}
          - {labels: '{alertname="KvhaulNoHandovers"}', value: 1}

  - name: a decoder on a bad network
    interval: 1m
    input_series:
      - {series: 'sglang:kvhaul_transfers_total{instance="d", op="pull"}', values: 0+100x30}
      - {series: 'sglang:kvhaul_failures_total{instance="d", op="pull", code="stalled"}', values: 0+10x30}
      - {series: 'sglang:kvhaul_failures_total{instance="d", op="pull", code="corrupt"}', values: 0x10 1x20}
      - {series: 'sglang:kvhaul_pulls_without_rdma_total{instance="d"}', values: 0+100x30}
      - {series: 'sglang:kvhaul_transfer_seconds_bucket{instance="d", op="pull", le="5"}', values: 0+50x30}
      - {series: 'sglang:kvhaul_transfer_seconds_bucket{instance="d", op="pull", le="10"}', values: 0+100x30}
      - {series: 'sglang:kvhaul_transfer_seconds_bucket{instance="d", op="pull", le="+Inf"}', values: 0+100x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="KvhaulHandoversFailing"}', value: 1}
          - {labels: '{alertname="KvhaulHandoversSlow"}', value: 1}
          - {labels: '{alertname="KvhaulWithoutRDMA"}', value: 1}
          - {labels: '{alertname="KvhaulBytesDamaged"}', value: 1}
