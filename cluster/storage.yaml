# The volume that raycluster.yaml and rayjob.yaml mount at /shared on every pod. It outlives both.
#
#   start:      kubectl apply -f cluster/storage.yaml
#   tear down:  kubectl delete -f cluster/storage.yaml    (this deletes the runs)
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: distrain-shared
spec:
  accessModes: [ReadWriteMany]
  storageClassName: nfs  # any class that many nodes can mount at once, and that user 1000 may write to
  resources:
    requests:
      storage: 500Gi
