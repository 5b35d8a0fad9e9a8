# For the Prometheus Operator. A Prometheus that goes by the pods' annotations does not need it.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: vllm
spec:
  selector:
    matchLabels: {app: vllm}
  podMetricsEndpoints:
    - {port: http, path: /metrics}
