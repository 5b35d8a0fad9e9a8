# vLLM prefill and decode servers behind a router. docs/production.md has the steps. No cluster has run this.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kvhaul
resources:
  - namespace.yaml
  - prefill.yaml
  - decode.yaml
  - router.yaml
  - network-policy.yaml
  # - pod-monitor.yaml # with the Prometheus Operator
images:
  - name: vllm-kvhaul
    newName: registry.example.com/vllm-kvhaul # built from the Dockerfile beside this file
    newTag: 0.1.0
configMapGenerator:
  - name: model
    literals: [MODEL=Qwen/Qwen3-8B]
secretGenerator:
  - name: kvhaul
    files: [secret] # openssl rand -hex 32 >secret
    options: {disableNameSuffixHash: true}
