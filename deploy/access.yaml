# Whoever can write in this namespace is root on every node.
apiVersion: v1
kind: Namespace
metadata:
  name: agentvm-system
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: agentvm
  namespace: agentvm-system
---
# The ConfigMaps and the Secret arrive as volumes, so the account can read none.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: agentvm
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, patch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: agentvm
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: agentvm
subjects:
  - kind: ServiceAccount
    name: agentvm
    namespace: agentvm-system
---
# A role cannot narrow a patch to one node or to one label. This does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: agentvm
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes]
  matchConditions:
    - name: agentvm
      expression: request.userInfo.username == "system:serviceaccount:agentvm-system:agentvm"
  variables:
    - name: labels
      expression: "[object, oldObject].map(node, node.metadata.?labels.orValue({}))"
    - name: annotations
      expression: "[object, oldObject].map(node, node.metadata.?annotations.orValue({}))"
  validations:
    - message: agentvm may change only the node that its pod is on
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([]) == [object.metadata.name]
    - message: agentvm may change only its own label and annotation
      expression: >-
        object.spec == oldObject.spec &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        variables.labels.all(side, side.all(key,
          key == "io.agentvm.ready" || variables.labels[0][?key] == variables.labels[1][?key])) &&
        variables.annotations.all(side, side.all(key,
          key == "io.agentvm.status" || variables.annotations[0][?key] == variables.annotations[1][?key]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: agentvm
spec:
  policyName: agentvm
  validationActions: [Deny]
