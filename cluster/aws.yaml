# Ray's cluster launcher on AWS: a small on-demand head, and GPU spot workers that come and go with the demand.
# Put in the image of cluster/Dockerfile, which the instances must be able to pull, an AMI with Docker and NVIDIA's
# driver (580 or newer) and container toolkit, two profiles, and your bucket. The security group that Ray makes admits
# only SSH from outside.
#
#   start:      ray up cluster/aws.yaml
#   connect:    ray dashboard cluster/aws.yaml &    (an SSH tunnel to port 8265)
#   submit:     distrain submit run.yaml dir=s3://BUCKET/runs/first 'cluster.workers=[1,4]' cluster.gpus=1 \
#                 --address http://127.0.0.1:8265
#   tear down:  ray down cluster/aws.yaml
cluster_name: distrain
auth_mode: token  # `ray up` takes the token in ~/.ray/auth_token to every host
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false  # `ray down` terminates the head rather than stopping it

auth:
  ssh_user: ubuntu

docker:
  image: REGISTRY/distrain:0.1
  container_name: distrain
  run_options:
    - --shm-size=8g  # for NCCL and data.loaders, which fail in a container's usual 64 MB
    - --ulimit nofile=65536:65536
  worker_run_options:  # without these, NVIDIA's runtime shows no GPU to an image that is not one of its own
    - --env NVIDIA_VISIBLE_DEVICES=all
    - --env NVIDIA_DRIVER_CAPABILITIES=compute,utility

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it runs the driver and the hub, and no worker
    node_config:
      InstanceType: m6i.xlarge
      ImageId: AMI
      # For the bucket and EC2, and with iam:PassRole for the workers' profile, which Ray's default role lacks.
      IamInstanceProfile: {Name: HEAD_PROFILE}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}
  spot-gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1, "accelerator_type:A10G": 1}
    node_config:
      InstanceType: g5.2xlarge
      ImageId: AMI
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: PROFILE}  # one that may read, write and delete in the bucket
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}

setup_commands: []  # the image has it all, and Ray's default would install another Ray
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address="$RAY_HEAD_IP:6379"
  # EC2 gives two minutes' notice before it takes a spot instance. The host is then drained: its runs save and move.
  - >-
    setsid --fork sh -c "python -m distrain.ray.cluster.spot_notice http://169.254.169.254
    && RAY_ADDRESS=$RAY_HEAD_IP:6379 ray drain-node --reason=DRAIN_NODE_REASON_PREEMPTION
    --reason-message=spot --deadline-remaining-seconds=110" >/tmp/spot-notice.log 2>&1 </dev/null
