# vLLM's servers are reached only by the router and by Prometheus. The router is open to the whole cluster.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vllm
spec:
  podSelector:
    matchLabels: {app: vllm}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: vllm-router}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: 8000}
---
# Decoders pull from prefill servers, and no connection goes the other way. These ports are enough for eight ranks.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvhaul
spec:
  podSelector:
    matchLabels: {app: vllm, role: prefill}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: vllm, role: decode}
      ports:
        - {port: 5600, endPort: 5607}
        - {port: 6600, endPort: 6607}
