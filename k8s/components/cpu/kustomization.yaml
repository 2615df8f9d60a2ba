# Replicas on CPUs, sized for a small model. Threads and the KV pool follow from the limits.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: StatefulSet, name: warmroute-replica}
    patch: |
      - {op: remove, path: /spec/template/spec/tolerations}
      - {op: test, path: /spec/template/spec/containers/0/env/0/name, value: WARMROUTE_DEVICE}
      - {op: replace, path: /spec/template/spec/containers/0/env/0/value, value: cpu}
      - op: replace
        path: /spec/template/spec/containers/0/resources
        value: {requests: {cpu: "2", memory: 3Gi}, limits: {cpu: "2", memory: 3Gi}}
      - {op: replace, path: /spec/volumeClaimTemplates/0/spec/resources/requests/storage, value: 5Gi}
  - target: {kind: Deployment, name: warmroute-gateway}
    patch: |
      - {op: replace, path: /spec/template/spec/containers/0/resources/requests/cpu, value: 100m}
