#!/usr/bin/env bash
# A Ray cluster on plain hosts that you can reach with ssh, and that reach each other on a private network.
# Each needs distrain with its `jobs` extra in the virtual environment VENV (default ~/venv). The first is the head.
#
#   start:      cluster/ssh.sh up gpu1 gpu2 gpu3
#   connect:    cluster/ssh.sh tunnel gpu1 &
#   submit:     distrain submit run.yaml dir=/shared/runs/first --address http://127.0.0.1:8265
#   tear down:  cluster/ssh.sh down gpu1 gpu2 gpu3
#
# The auth token is the one in ~/.ray/auth_token here, made if there is none. Set HEAD_IP if the head has several
# addresses, and RAY_OPTIONS for more options to each `ray start`.
set -euo pipefail
VENV=${VENV:-venv}
TOKEN=${RAY_AUTH_TOKEN_PATH:-$HOME/.ray/auth_token}
read -ra options <<<"${RAY_OPTIONS:-}"

# on HOST SCRIPT [ARGUMENT...]: ssh joins its arguments into one line for the host's shell, so each is quoted.
on() {
  local host=$1 script=$2
  shift 2
  # shellcheck disable=SC2029
  ssh -- "$host" "bash -ec $(printf '%q ' "$script" distrain "$@")"
}

# The token goes through stdin: a command line can be read by every user. `setsid` gives the host's Ray a session of
# its own, by which `down` ends it and no other Ray there.
# shellcheck disable=SC2016
START='
  state=~/.ray/distrain-$(hostname)
  if [ -s "$state/session" ] && pgrep --session "$(<"$state/session")" raylet >/dev/null; then
    echo "$(hostname): Ray is running already"; exit
  fi
  if [ ! -e "$1/bin/activate" ]; then
    echo "$(hostname): there is no virtual environment $1; make one with distrain[jobs] in it, or set VENV" >&2; exit 1
  fi
  (umask 077; mkdir -p "$state"; cat >"$state/token")
  . "$1/bin/activate"; shift
  export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=$state/token
  setsid --wait bash -c "echo \$\$ >\"\$0\"; exec ray start \"\$@\"" "$state/session" "$@" \
    </dev/null >"$state/log" 2>&1 || { tail -20 "$state/log" >&2; exit 1; }
  echo "$(hostname): started"'
# shellcheck disable=SC2016
STOP='
  state=~/.ray/distrain-$(hostname)
  if [ -s "$state/session" ]; then
    session=$(<"$state/session")
    if pgrep --session "$session" "raylet|gcs_server" >/dev/null; then
      pgrep --session "$session" | xargs -r kill -KILL 2>/dev/null || true
    fi
  fi
  rm -f "$state/session" "$state/token"
  echo "$(hostname): stopped"'

[ $# -ge 2 ] || { sed -n '2,11s/^# \{0,1\}//p' "$0" >&2; exit 2; }
command=$1 head=$2
shift 2
case $command in
  up)
    if [ ! -s "$TOKEN" ]; then
      (umask 077; mkdir -p "$(dirname "$TOKEN")"; od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >"$TOKEN")
    fi
    ip=${HEAD_IP:-$(on "$head" 'hostname -I | cut -d" " -f1' </dev/null)}
    on "$head" "$START" "$VENV" --head --node-ip-address="$ip" --port=6379 --dashboard-host=127.0.0.1 \
      ${options[@]+"${options[@]}"} <"$TOKEN"
    for host in "$@"; do
      on "$host" "$START" "$VENV" --address="$ip:6379" ${options[@]+"${options[@]}"} <"$TOKEN"
    done ;;
  tunnel)
    exec ssh -N -o ExitOnForwardFailure=yes -o ServerAliveInterval=30 -L 127.0.0.1:8265:127.0.0.1:8265 -- "$head" ;;
  down)
    status=0
    for host in "$@" "$head"; do on "$host" "$STOP" </dev/null || status=1; done
    exit "$status" ;;
  *) echo "ssh.sh: there is no command $command; the choices are up, tunnel and down" >&2; exit 2 ;;
esac
