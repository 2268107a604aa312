#!/usr/bin/env bash
# Runs a distrain command on a Ray cluster made of the job's nodes. Five minutes before the time limit it saves and
# requeues itself, and the next turn goes on from there. The current folder and the Python environment, which must be
# active, have to be on a file system that the nodes share.
#
#   start:      sbatch --nodes=2 --gpus-per-node=4 cluster/slurm.sbatch train run.yaml dir=runs/first
#   follow:     tail -f distrain-JOB.out
#   tear down:  scancel --batch --signal=TERM JOB    (it saves first; the same sbatch command resumes)
#
#SBATCH --job-name=distrain
#SBATCH --output=%x-%j.out
#SBATCH --open-mode=append
#SBATCH --time=04:00:00
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
set -euo pipefail
[ $# -gt 0 ] || { echo "usage: sbatch slurm.sbatch train|tune|resume ARGUMENT..." >&2; exit 2; }

driver="" requeue=""
save() { if [ -n "$driver" ]; then kill -TERM "$driver" 2>/dev/null || true; else exit 143; fi; }
trap 'requeue=yes; save' USR1
trap save TERM
finish() {
  local status=$?
  # A run that has failed or finished is not tried again. Slurm ends the steps, and so Ray, with the job.
  if [ -n "$requeue" ] && [ "$status" = 143 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
}
trap finish EXIT

# A token for this turn alone. srun hands it on in the environment, where other users cannot see it.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
export RAY_TMPDIR=/tmp/ray-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}  # on each node's own disk, and short, for its sockets
head=$SLURMD_NODENAME
# A node's own name often leads to 127.0.1.1, which no other node can use. Then Slurm's address for it is next best.
addresses() {
  getent ahostsv4 "$(hostname)" || true
  getent ahostsv4 "$(scontrol show node "$head" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')" || true
  hostname -I | tr ' ' '\n' || true
}
ip=${HEAD_IP:-$(addresses | awk '$1 ~ /^[0-9.]+$/ && $1 !~ /^(127|169\.254)\./ && !found++ { print $1 }')}
[ -n "$ip" ] || { echo "$head has no address that other nodes could reach; set HEAD_IP" >&2; exit 2; }
export RAY_ADDRESS=$ip:$((20000 + SLURM_JOB_ID % 10000))

# Ray counts the GPUs that Slurm shows it, but would count all of the node's CPUs.
# shellcheck disable=SC2016
start=(bash -c 'exec ray start --block --disable-usage-stats --num-cpus="$SLURM_CPUS_ON_NODE" "$@"' ray)
step=(srun --overlap --whole --ntasks-per-node=1 "--output=$SLURM_JOB_NAME-$SLURM_JOB_ID-ray.out" --open-mode=append)

await_nodes() {
  python - "$1" <<'PYTHON' &
import os, socket, sys, time

deadline = time.monotonic() + 300


def wait_for(condition):
    while not condition():
        if time.monotonic() > deadline:
            sys.exit("Ray did not start on every node within five minutes; see the job's -ray.out file")
        time.sleep(1)


def head_listens():
    host, port = os.environ["RAY_ADDRESS"].split(":")
    with socket.socket() as knock:
        return knock.connect_ex((host, int(port))) == 0


wait_for(head_listens)
import ray

ray.init(logging_level="error")
wait_for(lambda: sum(node["Alive"] for node in ray.nodes()) >= int(sys.argv[1]))
PYTHON
  wait $!  # unlike a command in the foreground, this lets a signal through
}

"${step[@]}" --nodes=1 --ntasks=1 --nodelist="$head" \
  "${start[@]}" --head --node-ip-address="$ip" --port="${RAY_ADDRESS##*:}" --include-dashboard=false &
await_nodes 1
others=$((SLURM_JOB_NUM_NODES - 1))
if [ "$others" -gt 0 ]; then
  "${step[@]}" --nodes="$others" --ntasks="$others" --exclude="$head" "${start[@]}" --address="$RAY_ADDRESS" &
  await_nodes "$SLURM_JOB_NUM_NODES"
fi

python -m distrain "$@" &
driver=$!
while kill -0 "$driver" 2>/dev/null; do wait "$driver" || true; done  # a signal ends a wait early
wait "$driver"
