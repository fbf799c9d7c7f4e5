# A CPU head and spot GPU workers on AWS, for `ray up`. runbooks/cloud.md has the steps.
# It passes Ray's schema, and Ray starts a worker from it on a mock of EC2. It has never been launched on AWS.
cluster_name: objdisc
auth_mode: token
max_workers: 8
upscaling_speed: 8.0
idle_timeout_minutes: 10 # longer than the `cluster` stage, during which all GPUs but one are idle

provider:
  type: aws
  region: us-west-2 # the bucket's region, or every image read is billed as cross-region traffic
  cache_stopped_nodes: false
  # The launcher's security group opens SSH alone, so the dashboard is reached through `ray dashboard`.

auth:
  ssh_user: ubuntu

docker:
  # Ray and Python as in requirements.txt. pip's torch and Faiss bring their own CUDA, so the image needs none.
  image: rayproject/ray:2.61.0-py314-cpu
  container_name: objdisc
  pull_before_run: true
  run_options: [--ulimit nofile=65536:65536]
  worker_run_options: [--gpus all]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # it runs the driver, and with it `reduce` and the report, but no worker
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: &image YOUR_AMI # Docker and an NVIDIA driver for CUDA 13: see the runbook
      IamInstanceProfile: {Name: objdisc-head} # runbooks/iam.yaml defines both profiles
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: objdisc-worker}

file_mounts:
  ~/requirements.txt: requirements.txt

# requirements.txt locks every runtime dependency. The package is not installed: each job uploads it.
setup_commands:
  - pip install --no-cache-dir -r ~/requirements.txt
head_setup_commands:
  - pip install --no-cache-dir boto3
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --object-manager-port=8076 --autoscaling-config=~/ray_bootstrap_config.yaml
    --dashboard-host=127.0.0.1 --metrics-export-port=8080 --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076 --disable-usage-stats
