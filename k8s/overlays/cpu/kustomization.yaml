apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: warmroute
resources:
  - ../../base
components:
  - ../../components/cpu
# Not in the component, where it would override the model of whoever includes that.
configMapGenerator:
  - name: warmroute-replica
    behavior: merge
    literals:
      - WARMROUTE_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
