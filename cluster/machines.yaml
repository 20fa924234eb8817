# Linux machines of your own. Each needs SSH with one key, rsync, python3 with pip, and its GPUs' driver or else gcc.
# Fill in the addresses and the user. Then, from the root of the checkout:
#
#   ray up cluster/machines.yaml
#   swarm submit run.yaml --cluster cluster/machines.yaml
#
# Add on_head=true for the head to compute too. The run's output must be a bucket, or a folder that all machines mount.
cluster_name: swarm
auth_mode: token  # `ray up` shares ~/.ray/auth_token with the nodes, and Ray refuses callers without it

# Ray listens on each machine's main interface and does not encrypt: keep the machines on a private network, or behind
# a firewall that admits only each other.
provider:
  type: local
  head_ip: 192.168.0.10
  worker_ips: [192.168.0.11, 192.168.0.12]
auth:
  ssh_user: YOUR-USER
  ssh_private_key: ~/.ssh/id_ed25519  # it is copied to the head, which sets up the workers

# What is installed, relative to the root of the checkout.
file_mounts:
  ~/swarm/swarm: swarm
  ~/swarm/pyproject.toml: pyproject.toml
  ~/swarm/constraints.txt: constraints.txt
  ~/swarm/README.md: README.md
  ~/swarm/install.sh: cluster/install.sh
rsync_exclude: ["**/__pycache__", "**/*.so"]

setup_commands:
  - EXTRAS=s3,tensorboard,wandb bash ~/swarm/install.sh

# Ray's default commands begin with `ray stop`, which ends every Ray process on a machine, whoever's it is. These leave
# a running one alone, and fail if somebody else's has the port. The wait lets `ray job stop` finish a checkpoint.
head_start_ray_commands:
  - >-
    PATH=~/swarm-env/bin:$PATH; pgrep -u "$USER" -ax gcs_server | grep -q swarm-env/ ||
    RAY_JOB_STOP_WAIT_TIME_S=1800 ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - >-
    PATH=~/swarm-env/bin:$PATH; pgrep -u "$USER" -ax raylet | grep -q "gcs-address=$RAY_HEAD_IP:6379" ||
    ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
