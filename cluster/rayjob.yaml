# One run on a cluster of its own, which is deleted at the end. It needs what cluster/raycluster.yaml needs.
# The config and the code must be in the image or under /shared.
#
#   start:      kubectl apply -f cluster/storage.yaml -f cluster/rayjob.yaml
#   follow:     kubectl logs --follow job/distrain-digits
#   tear down:  kubectl delete -f cluster/rayjob.yaml    (applying it again resumes the run)
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: distrain-digits
spec:
  # The job may start before the GPU pods have, and their image is large.
  entrypoint: distrain train /opt/distrain/examples/digits.yaml dir=/shared/runs/digits cluster.workers=4 cluster.gpus=1 cluster.wait=30min
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "600"  # a stopped job finishes its step and saves
  backoffLimit: 2  # if the head is lost, a new cluster goes on from the last checkpoint
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token  # KubeRay makes the token, and keeps it in a Secret that has the cluster's name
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
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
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
