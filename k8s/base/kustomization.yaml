# Two gateways and their store, over two GPU replicas.
# It needs a Secret named `warmroute`: see docs/deploying.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: warmroute
resources:
  - namespace.yaml
  - rbac.yaml
  - gateway.yaml
  - state.yaml
  - replica.yaml
  - network-policy.yaml
configMapGenerator:
  - name: warmroute-replica
    literals:
      - WARMROUTE_MODEL=Qwen/Qwen3-4B
  # It keeps its name, so a change is picked up with no rollout.
  - name: warmroute-config
    files: [config.yaml]
    options: {disableNameSuffixHash: true}
