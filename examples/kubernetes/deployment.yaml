apiVersion: apps/v1
kind: Deployment
metadata: { name: weir }
spec:
  replicas: 2
  selector: { matchLabels: { app: weir } }
  template:
    metadata: { labels: { app: weir } }
    spec:
      automountServiceAccountToken: false
      # More than the preStop sleep and Weir's `timeouts.drain` together.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: weir
          image: weir
          envFrom: [{ secretRef: { name: weir } }]
          ports:
            - { name: http, containerPort: 8080 }
            - { name: admin, containerPort: 9090 }
          livenessProbe: { httpGet: { path: /healthz, port: admin } }
          readinessProbe: { httpGet: { path: /readyz, port: admin }, periodSeconds: 2 }
          # Traffic still arrives for a moment after a pod is told to stop.
          lifecycle: { preStop: { exec: { command: [sleep, "5"] } } }
          # The memory is twice the default `max_buffered`.
          resources: { requests: { cpu: 250m, memory: 512Mi } }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/weir, readOnly: true }
            - { name: state, mountPath: /var/lib/weir }
            - { name: bodies, mountPath: /tmp }
      volumes:
        - { name: config, configMap: { name: weir } }
        # The counts are in Redis, so a pod's own state may go with the pod.
        - { name: state, emptyDir: {} }
        - { name: bodies, emptyDir: {} }
