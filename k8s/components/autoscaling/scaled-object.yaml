apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: warmroute-replica
spec:
  scaleTargetRef: {kind: StatefulSet, name: warmroute-replica}
  minReplicaCount: 2
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      # A new replica takes minutes to load, and a removed one takes its cache with it.
      behavior:
        scaleUp:
          stabilizationWindowSeconds: 60
          policies: [{type: Pods, value: 2, periodSeconds: 180}]
        scaleDown:
          stabilizationWindowSeconds: 900
          policies: [{type: Pods, value: 1, periodSeconds: 600}]
  # Each threshold is for one replica, and the larger need wins.
  triggers:
    - name: queued
      type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: sum(avg_over_time(model:warmroute_queued_requests:sum{namespace="warmroute"}[1m]))
        threshold: "2"
        ignoreNullValues: "false"
    # A fleet that keeps up has no queue, so by the first alone it would shrink until it fell behind.
    - name: running
      type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: sum(max by (replica) (warmroute_replica_running_requests{namespace="warmroute"}))
        threshold: "16"
        ignoreNullValues: "false"
