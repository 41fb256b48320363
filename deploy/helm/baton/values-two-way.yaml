# Engines without fixed roles, on top of values.yaml and, for NPUs, values-rbln.yaml. Set the targets
# to what your users need.
pools: [both]

both:
  replicas: 2

targets:
  firstTokenMs: 2000
  tokenGapMs: 250
