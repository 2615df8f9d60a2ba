# Stock SGLang in place of warmroute's own engine.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: replica.yaml
