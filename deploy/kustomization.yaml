# docs/kubernetes.md explains these, and the ConfigMaps and the Secret that you may add.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - access.yaml
  - daemonset.yaml
  - runtimeclass.yaml
images:
  # This is the name in the archive that `make dist` builds. Change it to where you have pushed that.
  - name: agentvm
    newName: localhost/agentvm
    newTag: 0.1.0
