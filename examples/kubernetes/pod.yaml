# An engine with kvhaul beside it. This manifest has not been run on a cluster.
#
# It needs Kubernetes 1.29 or later, the image of the Dockerfile, and a secret:
#   kubectl create secret generic kvhaul --from-literal=secret="$(openssl rand -hex 32)"
#
# Once a change to the ConfigMap or the secret has reached the pod, apply it with
#   kubectl exec decode-0 -c kvhaul -- kvhaul reload --socket /run/kvhaul/kvhaul.sock
apiVersion: v1
kind: ConfigMap
metadata:
  name: kvhaul
data:
  kvhaul.yaml: |
    metrics: ":9600"
    socket: /run/kvhaul/kvhaul.sock
    secret_file: /etc/kvhaul/secret/secret
    log: {format: json}
    cache:
      model: meta-llama/Llama-3.1-8B
      dtype: bfloat16
      layers: 32
      kv_heads: 8
      head_size: 128
      blocks: 4096 # 8 GiB
    transports:
      - name: tcp
        options: {port: 5601} # fixed, so that a network policy can name it
---
apiVersion: v1
kind: Pod
metadata:
  name: decode-0
spec:
  securityContext:
    runAsUser: 1000 # the sockets admit only their owner, so both containers have one user
    runAsGroup: 1000
    runAsNonRoot: true
    fsGroup: 1000
    seccompProfile: {type: RuntimeDefault}
  terminationGracePeriodSeconds: 60 # for the engine's exit and then the drain
  initContainers:
    - name: kvhaul
      image: registry.example.com/kvhaul:0.1.0
      restartPolicy: Always # it starts before the engine and stops after it
      args: [serve, --config, /etc/kvhaul/config/kvhaul.yaml, --listen, ":5600", --advertise, $(POD_IP)]
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      env:
        - name: POD_IP
          valueFrom: {fieldRef: {fieldPath: status.podIP}}
      ports:
        - {name: peers, containerPort: 5600}
        - {name: payload, containerPort: 5601}
        - {name: metrics, containerPort: 9600}
      startupProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 1, failureThreshold: 120}
      readinessProbe: {httpGet: {path: /readyz, port: metrics}}
      livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5}
      resources:
        requests: {cpu: "2"}
        # The arena counts against this container. After a restart the engine still maps the old
        # one until it notices, so there is room for two.
        limits: {memory: 17Gi}
      volumeMounts:
        - {name: run, mountPath: /run/kvhaul}
        - {name: config, mountPath: /etc/kvhaul/config}
        - {name: secret, mountPath: /etc/kvhaul/secret}
  containers:
    - name: engine
      image: registry.example.com/engine:latest
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: run, mountPath: /run/kvhaul}
  volumes:
    - {name: run, emptyDir: {}}
    - {name: config, configMap: {name: kvhaul}}
    - {name: secret, secret: {secretName: kvhaul, defaultMode: 0440}}
