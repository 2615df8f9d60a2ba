# Replicas ask for no key, and their events hold every prompt, so only gateways may reach them,
# and each other, to pull blocks.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: warmroute-replica
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: warmroute-replica}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: warmroute-gateway}
        - podSelector:
            matchLabels: {app.kubernetes.io/name: warmroute-replica}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: warmroute-gateway
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: warmroute-gateway}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: http
    - ports:
        - port: admin
      from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
---
# Whoever can write to the store can drain replicas and load adapters.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: warmroute-state
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: warmroute-state}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: warmroute-gateway}
