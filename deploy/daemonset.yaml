apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: agentvm
  namespace: agentvm-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: agentvm
  template:
    metadata:
      labels:
        app.kubernetes.io/name: agentvm
    spec:
      serviceAccountName: agentvm
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      # It works in the node's own mount namespace, which it finds through the node's init process.
      hostPID: true
      hostNetwork: true
      containers:
        - name: node
          image: agentvm
          args: [node, --name=$(NODE_NAME), --uninstall=$(UNINSTALL)]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: UNINSTALL
              value: "false"
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
          volumeMounts:
            - {name: settings, mountPath: /volumes/settings, readOnly: true}
            - {name: policies, mountPath: /volumes/policies, readOnly: true}
            - {name: secrets, mountPath: /volumes/secrets, readOnly: true}
      volumes:
        - name: settings
          configMap: {name: agentvm-settings, optional: true}
        - name: policies
          configMap: {name: agentvm-policies, optional: true}
        - name: secrets
          secret: {secretName: agentvm-secrets, optional: true, defaultMode: 0400}
