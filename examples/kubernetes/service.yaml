apiVersion: v1
kind: Service
metadata: { name: weir }
spec:
  type: LoadBalancer
  # Keeps the clients' addresses.
  externalTrafficPolicy: Local
  selector: { app: weir }
  ports: [{ name: http, port: 80, targetPort: http }]
