# A standing cluster on Kubernetes that adds GPU pods as jobs ask for them. It needs KubeRay 1.6 or newer, the image
# of cluster/Dockerfile in place of REGISTRY/distrain:0.1, and the volume of cluster/storage.yaml.
#
#   start:      kubectl apply -f cluster/storage.yaml -f cluster/raycluster.yaml
#   connect:    export RAY_AUTH_TOKEN=$(kubectl get secret distrain -o jsonpath='{.data.auth_token}' | base64 -d)
#               kubectl port-forward service/distrain-head-svc 8265 &
#   submit:     distrain submit run.yaml dir=/shared/runs/first cluster.workers=4 cluster.gpus=1 \
#                 --address http://127.0.0.1:8265
#   tear down:  kubectl delete -f cluster/raycluster.yaml
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: distrain
spec:
  rayVersion: 2.61.0
  authOptions:
    mode: token  # KubeRay makes the token, and keeps it in a Secret that has the cluster's name
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300
  headGroupSpec:
    serviceType: ClusterIP  # the dashboard is reached through a port-forward only
    rayStartParams:
      num-cpus: "0"  # it runs the driver and the hub, and no worker
    template:
      spec:
        securityContext: {runAsUser: 1000, fsGroup: 1000}
        containers:
          - name: head
            image: REGISTRY/distrain:0.1
            resources:
              requests: {cpu: "4", memory: 16Gi}
              limits: {cpu: "4", memory: 16Gi}
            volumeMounts:
              - {name: shared, mountPath: /shared}
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - name: shared
            persistentVolumeClaim: {claimName: distrain-shared}
          - name: shm  # for Ray's object store
            emptyDir: {medium: Memory, sizeLimit: 6Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          securityContext: {runAsUser: 1000, fsGroup: 1000}
          terminationGracePeriodSeconds: 600  # a pod that is evicted drains, so its runs save and move
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: REGISTRY/distrain:0.1
              env:
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "590"}  # Ray would stop after 30 s
              resources:
                requests: {cpu: "16", memory: 96Gi, nvidia.com/gpu: "2"}
                limits: {cpu: "16", memory: 96Gi, nvidia.com/gpu: "2"}
              volumeMounts:
                - {name: shared, mountPath: /shared}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: shared
              persistentVolumeClaim: {claimName: distrain-shared}
            - name: shm  # for NCCL and data.loaders, which fail in a container's usual 64 MB
              emptyDir: {medium: Memory, sizeLimit: 48Gi}
