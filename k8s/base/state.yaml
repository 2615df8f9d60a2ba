# The store through which the gateways act as one. It needs no volume: they fill it again,
# but for stored responses.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: warmroute-state
spec:
  replicas: 1
  # With two at once, the gateways would split into two groups.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: warmroute-state}
  template:
    metadata:
      labels: {app.kubernetes.io/name: warmroute-state}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: valkey/valkey:9.1
          command: [valkey-server]
          # The network policy lets only gateways in.
          args: [--save, "", --protected-mode, "no"]
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          livenessProbe:
            exec: {command: [valkey-cli, ping]}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: warmroute-state
spec:
  selector: {app.kubernetes.io/name: warmroute-state}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
