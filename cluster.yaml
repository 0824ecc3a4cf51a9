# An autoscaling cluster on AWS: a CPU head, and spot GPU workers only while there is work.
# Set the image id and the region, then follow docs/cluster.md. Run `ray up` from this folder.
cluster_name: llm-reachability
auth_mode: token
max_workers: 8
upscaling_speed: 2.0
idle_timeout_minutes: 3

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false  # `ray down` terminates the nodes, so that no disk goes on being billed

auth:
  ssh_user: ubuntu

# The image pins Ray and Python, which must be the same on every node. Its CUDA is the pinned
# torch's, 13.0, which needs NVIDIA driver 580 or later.
docker:
  image: rayproject/ray:2.61.0-py311-cu130
  container_name: llm-reachability
  run_options: ["--ulimit nofile=65536:65536"]

# On each host, before its container starts: a node whose driver is too old stops here and says why.
# The head has no GPU but the same image, so `ray up` finds that out before any GPU is rented.
initialization_commands:
  - |
    driver=$(PATH=$PATH:/sbin modinfo -F version nvidia 2>/dev/null | grep -Eo -m1 '^[0-9]+');
    if [ -n "$driver" ] && [ "$driver" -lt 580 ]; then
      echo "NVIDIA driver $driver is too old for CUDA 13.0. Set ImageId to an image with 580 or later.";
      exit 1;
    fi

head_node_type: head
available_node_types:
  head:
    # With no CPUs on offer, no worker lands here, and a study asks for GPUs by itself.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      # Ray's default has too old a driver. docs/cluster.md shows how to look one up.
      ImageId: &image ami-REPLACE-ME
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g5.2xlarge  # one A10G with 24 GB
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}

file_mounts:
  ~/checkout: .
rsync_exclude: [.git, .venv, .venv-oldest, results]
rsync_filter: [.gitignore]

setup_commands:
  - pip install --constraint ~/checkout/constraints.txt ~/checkout
head_setup_commands:
  - pip install --constraint ~/checkout/constraints.txt boto3
worker_setup_commands: []

# The head alone writes results, with the S3 access of the role that `ray up` gives it.
# The dashboard runs any code that it is sent, so it is reached only through `ray dashboard`.
head_start_ray_commands:
  - ray stop
  - cd ~/checkout && ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
