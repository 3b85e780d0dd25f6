#!/usr/bin/env bash
# with_cluster.sh COMMAND...: runs COMMAND beside a real SLURM cluster of two nodes, n1 and n2, which ends with it.
# Needs root, and Debian's slurmd, slurmctld, slurm-client and iproute2. The cluster has no authentication, so it lives
# in namespaces of its own, whose only network is loopback.
set -eu
if [ -z "${TEST_CLUSTER:-}" ]; then
  folder=$(mktemp -d)
  trap 'rm -rf "$folder"' EXIT
  TEST_CLUSTER=$folder unshare --net --uts --pid --fork --kill-child --mount-proc "$0" "$@"
  exit
fi
folder=$TEST_CLUSTER
unset "${!SLURM_@}" "${!SBATCH_@}"
export SLURM_CONF=$folder/slurm.conf

hostname login
ip link set lo up
for number in 1 2; do ip address add 127.0.0.1$number/8 dev lo; done
printf '127.0.0.1 localhost login\n127.0.0.11 n1\n127.0.0.12 n2\n' > "$folder/hosts"
mount --bind "$folder/hosts" /etc/hosts

# The recipes ask for GPUs. SLURM only counts these files, and the jobs run on CPU.
touch "$folder"/gpu{0..7}
echo "Name=gpu File=$folder/gpu[0-7]" > "$folder/gres.conf"
cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=login(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
KillWait=15
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
StateSaveLocation=$folder
SlurmdSpoolDir=$folder/%n
SlurmctldPidFile=$folder/controller.pid
SlurmdPidFile=$folder/%n.pid
NodeName=n1 Port=17001 CPUs=16 Gres=gpu:8
NodeName=n2 Port=17002 CPUs=16 Gres=gpu:8
PartitionName=all Nodes=ALL Default=YES State=UP
CONF
slurmctld -D > "$folder/controller.log" 2>&1 &
for node in n1 n2; do
  mkdir "$folder/$node"
  unshare --uts sh -c "hostname $node && exec slurmd -D -N $node" > "$folder/$node.log" 2>&1 &
done
is_up() { [ "$(sinfo -h -t idle -o %D 2> /dev/null)" = 2 ]; }
for _ in $(seq 60); do is_up && break; sleep 0.5; done
is_up || { tail "$folder"/*.log; exit 1; }
"$@"
