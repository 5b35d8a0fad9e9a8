apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  replicas: 1
  selector:
    matchLabels: {app: vllm-router}
  template:
    metadata:
      labels: {app: vllm-router}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "29000"}
    spec:
      serviceAccountName: router
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: vllm-kvhaul
          command: [vllm-router]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --vllm-pd-disaggregation
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=8000
            - --prefill-selector
            - app=vllm
            - role=prefill
            - --decode-selector
            - app=vllm
            - role=decode
            - --prometheus-host=0.0.0.0
            - --prometheus-port=29000
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports:
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 29000}
          readinessProbe: {httpGet: {path: /readiness, port: http}, periodSeconds: 5}
          livenessProbe: {httpGet: {path: /liveness, port: http}, initialDelaySeconds: 10}
          resources:
            requests: {cpu: "1"}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: router
spec:
  selector: {app: vllm-router}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: router
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: router}
subjects:
  - {kind: ServiceAccount, name: router}
