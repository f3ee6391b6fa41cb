# A GPU head and up to 16 CPU workers on AWS. Replace YOUR_AMI, then from the repository's root:
#   ray up deploy/ray-cluster.yaml
cluster_name: qfleet
# `ray up` sends this machine's ~/.ray/auth_token to every node, and makes one if there is none.
auth_mode: token
max_workers: 16
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  # `ray down` then only stops the head, and its disk keeps the run folders.
  cache_stopped_nodes: true
  # Shards listen on random ports. The security group that Ray makes opens every port between the
  # nodes, and only SSH to the outside. One of your own must do the same.

auth:
  ssh_user: ubuntu

head_node_type: gpu_head
available_node_types:
  gpu_head:
    # Only actors reserve CPUs, so this leaves the head's cores to the learner and the shards.
    resources: {CPU: 0, GPU: 1}
    node_config:
      InstanceType: g6.4xlarge
      ImageId: &image YOUR_AMI # Ubuntu 26.04, for its Python 3.14, with the NVIDIA driver
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 500, VolumeType: gp3, DeleteOnTermination: false}
  cpu_worker:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 16}
    node_config:
      InstanceType: c7a.4xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot} # a lost actor starts again elsewhere
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 100, VolumeType: gp3}

# Every node installs qfleet from a copy of this checkout.
file_mounts:
  ~/qfleet: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]
setup_commands:
  - sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=300 install -y python3-venv
  - python3 -m venv ~/venv
  - grep -q '~/venv/' ~/.bashrc || echo 'source ~/venv/bin/activate' >> ~/.bashrc
  - ~/venv/bin/pip install -c ~/qfleet/constraints.txt ~/qfleet
head_setup_commands:
  - ~/venv/bin/pip install boto3

# The dashboard stays on the head's loopback, and `ray dashboard` tunnels to it.
# Without the wait, `ray job stop` would kill a run 3 seconds after its SIGTERM.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_JOB_STOP_WAIT_TIME_S=120
    ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
