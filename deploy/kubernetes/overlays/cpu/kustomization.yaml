# The chart's defaults: engines on CPUs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: baton
resources:
  - ../../base
  - generated.yaml
