# The proxy, and all else that the overlays share. It has no engines, so apply an overlay.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - generated.yaml
