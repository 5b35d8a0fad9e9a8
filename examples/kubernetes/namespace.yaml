apiVersion: v1
kind: Namespace
metadata:
  name: kvhaul
  labels:
    pod-security.kubernetes.io/enforce: restricted
