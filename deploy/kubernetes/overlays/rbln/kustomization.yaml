# The chart with values-rbln.yaml: one Rebellions NPU for each engine.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: baton
resources:
  - ../../base
  - generated.yaml
