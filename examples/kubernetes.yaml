# GPU workers that scale from zero on the queue's depth, with KEDA. This file has not been run.
# It assumes Prometheus at prometheus:9090, scraping annotated pods, and two images of the Dockerfile:
#   kubectl create secret generic tokenspool --from-literal TOKENSPOOL_REDIS=redis://... \
#     --from-literal TOKENSPOOL_API_KEY=...
apiVersion: apps/v1
kind: Deployment
metadata: {name: gateway}
spec:
  selector: {matchLabels: {app: gateway}}
  template:
    metadata:
      labels: {app: gateway}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      enableServiceLinks: false  # A Service named tokenspool would otherwise set TOKENSPOOL_PORT.
      containers:
        - name: gateway
          image: tokenspool-gateway
          args: [tokenspool, serve, --host, 0.0.0.0, --expect-model, Qwen/Qwen3-8B,
                 --metrics-port, "9464"]
          envFrom: [{secretRef: {name: tokenspool}}]
          readinessProbe: {httpGet: {path: /health, port: 8000}}
---
apiVersion: v1
kind: Service
metadata: {name: gateway}
spec:
  selector: {app: gateway}
  ports: [{port: 8000}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: worker}
spec:
  selector: {matchLabels: {app: worker}}
  template:
    metadata:
      labels: {app: worker}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      terminationGracePeriodSeconds: 330  # Longer than the drain.
      containers:
        - name: worker
          image: tokenspool-worker-gpu
          args: [tokenspool, worker, --model, Qwen/Qwen3-8B, --drain-seconds, "300",
                 --metrics-host, 0.0.0.0, --metrics-port, "9464"]
          envFrom: [{secretRef: {name: tokenspool}}]
          resources: {limits: {nvidia.com/gpu: 1}}
          readinessProbe: {httpGet: {path: /health, port: 9464}}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: worker}
spec:
  scaleTargetRef: {name: worker}
  minReplicaCount: 0
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus:9090
        # Every gateway and worker reports the whole queue, hence `max`. Running jobs count too,
        # or workers that keep the queue empty would be scaled away.
        query: >-
          sum(max by (priority) (tokenspool_queued_jobs{model="Qwen/Qwen3-8B"}))
          + max(tokenspool_leased_jobs{model="Qwen/Qwen3-8B"})
        ignoreNullValues: "false"  # No metric is an error, and not an empty queue.
        threshold: "512"  # Jobs for each worker.
