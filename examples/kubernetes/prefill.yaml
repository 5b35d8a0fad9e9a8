apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefill
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm, role: prefill}
  template:
    metadata:
      labels: {app: vllm, role: prefill}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service named vllm would set VLLM_PORT, which vLLM reads
      terminationGracePeriodSeconds: 90 # more than --shutdown-timeout
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: vllm
          image: vllm-kvhaul
          command: [vllm, serve, $(MODEL)]
          args:
            - --port=8000
            - --tensor-parallel-size=1
            - --shutdown-timeout=60
            - >-
              --kv-transfer-config={"kv_connector": "KvhaulConnector", "kv_connector_module_path": "kvhaul.vllm",
              "kv_role": "kv_producer",
              "kv_connector_extra_config": {"listen": "0.0.0.0:5600", "secret_file": "/etc/kvhaul/secret"}}
          env:
            - name: MODEL
              valueFrom: {configMapKeyRef: {name: model, key: MODEL}}
            - name: VLLM_HOST_IP # the address that kvhaul gives its peers
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: HOME, value: /home/vllm}
            - {name: USER, value: vllm} # torch asks for a name, which this user lacks in the image
          ports:
            - {name: http, containerPort: 8000}
            - {name: kvhaul, containerPort: 5600} # each further rank takes the next port of both
            - {name: kvhaul-tcp, containerPort: 6600}
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, failureThreshold: 360}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 10}
          resources:
            requests: {cpu: "8"}
            # 24 GiB for vLLM, and for each rank 4.5 GiB: twice the pool, and room for the sidecar.
            limits: {memory: 29Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secret, mountPath: /etc/kvhaul, readOnly: true}
            - {name: home, mountPath: /home/vllm}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: secret, secret: {secretName: kvhaul, defaultMode: 0440}}
        - {name: home, emptyDir: {}} # the model is downloaded here: use a volume that lasts
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}} # for vLLM's ranks, not for kvhaul
