# The names and types of the ray.io/v1 fields that cluster/ is likely to use, after the API reference of KubeRay
# (github.com/ray-project/kuberay, docs/reference/api.md, Apache-2.0). It is a part of that API: add a field from
# there when a manifest needs it. PodTemplateSpec and ObjectMeta are checked against Kubernetes' own schemas.
choices:
  AuthMode: [disabled, token]
  AutoscalerVersion: [v1, v2]
  UpscalingMode: [Default, Aggressive, Conservative]
  ServiceType: [ClusterIP, NodePort, LoadBalancer, ExternalName]
types:
  RayCluster: {apiVersion: string, kind: string, metadata: ObjectMeta, spec: RayClusterSpec}
  RayJob: {apiVersion: string, kind: string, metadata: ObjectMeta, spec: RayJobSpec}
  AuthOptions: {mode: AuthMode, secretName: string, enableK8sTokenAuth: boolean}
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
