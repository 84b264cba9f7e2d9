apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: agentvm
handler: agentvm
# docs/performance.md has the measurements behind these.
overhead:
  podFixed:
    memory: 256Mi
    cpu: 100m
scheduling:
  nodeSelector:
    io.agentvm.ready: "true"
