# An autoscaling AWS cluster: a CPU head, and spot GPU workers from zero. docs/clusters.md says how to use it.
# Checked against Ray's schema; never launched. Set the three values marked CHANGE, then, in the checkout:
#   .venv/bin/pip wheel --no-deps --wheel-dir dist . && .venv/bin/ray up cluster.yaml
cluster_name: wsod
max_workers: 64
upscaling_speed: 2.0
idle_timeout_minutes: 3

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false
  # No public addresses: run `ray up` from inside the VPC, or over a VPN. The subnets need a NAT gateway.
  use_internal_ips: true

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-gpu
  container_name: wsod

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # the driver has the head to itself
    node_config: &node
      InstanceType: m7i.xlarge
      IamInstanceProfile: {Name: wsod-head}  # CHANGE: may start instances, pass the workers' role, and use your buckets
      # A group that Ray creates has SSH open to the world, whatever else it is told. So bring your own.
      SecurityGroupIds: [sg-00000000000000000]  # CHANGE: allows all from itself, and port 22 from your network
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, Encrypted: true}}]
  gpu:
    min_workers: 0
    max_workers: 64
    resources: {CPU: 16, GPU: 1}
    node_config:
      <<: *node
      InstanceType: g6.4xlarge  # reading and decoding need the cores
      IamInstanceProfile: {Name: wsod-worker}  # CHANGE: may use your buckets
      InstanceMarketOptions: {MarketType: spot}

file_mounts:
  /opt/wsod/dist: ./dist
  /opt/wsod/jobs: ./jobs
  /opt/wsod/auth_token: ~/.ray/auth_token  # made by: ray get-auth-token --generate

# Each list replaces one of Ray's defaults, which install a nightly build and open the dashboard to the network.
setup_commands:
  - pip install "ray==2.61.0" "torch==2.14.1" "torchvision==0.29.1" "timm==1.0.32" "transformers==5.27.1" /opt/wsod/dist/*.whl
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=/opt/wsod/auth_token
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=/opt/wsod/auth_token ray start --address=$RAY_HEAD_IP:6379
