# Spot nodes with 4 or 8 GPUs on AWS, from zero, for workers that are device groups. Deploy aws-account.yaml once, as
# aws.yaml describes. Then, from the root of the checkout, with `pip install '.[aws]'`:
#
#   ray up cluster/aws-multi-gpu.yaml
#   swarm submit examples/cloud.yaml parallel=auto output=s3://YOUR-BUCKET/first --cluster cluster/aws-multi-gpu.yaml
#
# A group takes its GPUs on one node, so only the types with enough of them are bought for it. `swarm plan --nodes`
# compares the types before you pay. The head costs money until `ray down cluster/aws-multi-gpu.yaml`.
cluster_name: swarm-multi-gpu
max_workers: 8
upscaling_speed: 8  # all that a run asks for at once
idle_timeout_minutes: 5
auth_mode: token  # `ray up` shares ~/.ray/auth_token with the nodes, and Ray refuses callers without it

# Ray's own security group admits SSH from anywhere, and everything else only from the cluster's nodes.
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  # It runs the coordinator, which reads the data but never holds the model.
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
      IamInstanceProfile: {Name: swarm-head}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}]

  # Among the types that a worker fills equally well, the one with the highest priority is bought first. `parallel: auto`
  # goes by each type's GPU and `memory`, the host's. The A100 is labelled as Ray names it, and counts as 40 GB.
  l40s-4:
    priority: 3
    min_workers: 0
    max_workers: 8
    resources: {CPU: 48, GPU: 4, "accelerator_type:L40S": 1, memory: 340000000000}
    labels: {ray.io/node-group: l40s-4, ray.io/accelerator-type: L40S}
    node_config: &worker
      InstanceType: g6e.12xlarge
      ImageId: *image
      IamInstanceProfile: {Name: swarm-worker}  # Ray would give a role to the head only
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 500, VolumeType: gp3}}]
  h100-8:
    priority: 2
    min_workers: 0
    max_workers: 4
    resources: {CPU: 192, GPU: 8, "accelerator_type:H100": 1, memory: 1800000000000}
    labels: {ray.io/node-group: h100-8, ray.io/accelerator-type: H100}
    node_config: {<<: *worker, InstanceType: p5.48xlarge}
  a100-8:
    priority: 1
    min_workers: 0
    max_workers: 4
    resources: {CPU: 96, GPU: 8, "accelerator_type:A100": 1, memory: 1000000000000}
    labels: {ray.io/node-group: a100-8, ray.io/accelerator-type: A100}
    node_config: {<<: *worker, InstanceType: p4d.24xlarge}

# What is installed, relative to the root of the checkout.
file_mounts:
  ~/swarm/swarm: swarm
  ~/swarm/pyproject.toml: pyproject.toml
  ~/swarm/constraints.txt: constraints.txt
  ~/swarm/README.md: README.md
  ~/swarm/install.sh: cluster/install.sh
rsync_exclude: ["**/__pycache__", "**/*.so"]

setup_commands:
  - EXTRAS=aws,tensorboard,wandb bash ~/swarm/install.sh
head_setup_commands: []
worker_setup_commands: []

# SWARM_CLOUD has workers watch this cloud's preemption notices, and the wait lets `ray job stop` finish a checkpoint.
# EC2 may launch fewer nodes than asked with no error, and Ray waits for the rest until its request times out.
# `ray up` on a running cluster restarts Ray and ends its jobs; add --no-restart to install only.
head_start_ray_commands:
  - ~/swarm-env/bin/ray stop
  - >-
    ulimit -n 65536; PATH=~/swarm-env/bin:$PATH RAY_JOB_STOP_WAIT_TIME_S=1800
    RAY_AUTOSCALER_RECONCILE_REQUEST_STATUS_TIMEOUT_S=120
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ~/swarm-env/bin/ray stop
  - >-
    ulimit -n 65536; PATH=~/swarm-env/bin:$PATH SWARM_CLOUD=aws
    ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
