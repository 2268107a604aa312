# What KubeRay's ray.io/v1 CRDs say of the fields that cluster/ is likely to use: names, types, choices, and which
# are required. It was read from the RayJobSpec and RayClusterSpec in ray.io_raycronjobs.yaml at commit 12cb11e of
# github.com/ray-project/kuberay (ray-operator/config/crd/bases, Apache-2.0). Add a field from there when a manifest
# needs it. PodTemplateSpec and ObjectMeta are checked against Kubernetes' own schemas.
choices:
  AuthMode: [disabled, token]
  AutoscalerVersion: [v1, v2]
  UpscalingMode: [Default, Aggressive, Conservative]
  ServiceType: [ClusterIP, NodePort, LoadBalancer, ExternalName]  # the CRD takes any text, but a Service does not
required:
  RayClusterSpec: [headGroupSpec]
  HeadGroupSpec: [template]
  WorkerGroupSpec: [groupName, maxReplicas, minReplicas, template]
types:
  RayCluster: {apiVersion: string, kind: string, metadata: ObjectMeta, spec: RayClusterSpec}
  RayJob: {apiVersion: string, kind: string, metadata: ObjectMeta, spec: RayJobSpec}
  AuthOptions: {mode: AuthMode}
  AutoscalerOptions:
    image: string
    idleTimeoutSeconds: integer
    upscalingMode: UpscalingMode
    version: AutoscalerVersion
  RayClusterSpec:
    authOptions: AuthOptions
    autoscalerOptions: AutoscalerOptions
    enableInTreeAutoscaling: boolean
    headGroupSpec: HeadGroupSpec
    headServiceAnnotations: strings
    managedBy: string
    rayVersion: string
    suspend: boolean
    workerGroupSpecs: [WorkerGroupSpec]
  HeadGroupSpec:
    enableIngress: boolean
    rayStartParams: strings
    serviceType: ServiceType
    template: PodTemplateSpec
  WorkerGroupSpec:
    groupName: string
    idleTimeoutSeconds: integer
    maxReplicas: integer
    minReplicas: integer
    numOfHosts: integer
    rayStartParams: strings
    replicas: integer
    template: PodTemplateSpec
  RayJobSpec:
    activeDeadlineSeconds: integer
    backoffLimit: integer
    clusterSelector: strings
    entrypoint: string
    entrypointNumCpus: number
    entrypointNumGpus: number
    jobId: string
    metadata: strings
    rayClusterSpec: RayClusterSpec
    runtimeEnvYAML: string
    shutdownAfterJobFinishes: boolean
    submitterPodTemplate: PodTemplateSpec
    suspend: boolean
    ttlSecondsAfterFinished: integer
