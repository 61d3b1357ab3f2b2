#!/bin/bash
# Start one replica of a model server per node, behind nginx, and run the serving notebook on them.
# Activate rackbook's environment first. The first node needs nginx and curl.
#   sbatch examples/serving.sbatch 'vllm serve MODEL -tp 8 --host 0.0.0.0 --port $PORT' --preset full
# The first argument is the server's command. It must listen on $PORT, and answer /health when it
# is ready. The other arguments are passed to `rackbook run serving`.
#SBATCH --job-name=serving
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=240
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
set -euo pipefail

server=${1:?give the command of the server as the first argument}
shift
export PORT=${PORT:-$((20000 + SLURM_JOB_ID % 5000))}
front=127.0.0.1:$((PORT + 1))
deadline=$((SECONDS + ${START_SECONDS:-1800}))
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
# Count the requested GPUs, because --exclusive allocates all of them. Override with -p gpus=N.
per_node=${SLURM_GPUS_PER_NODE:-0}
gpus=$((${#nodes[@]} * ${per_node##*:}))
PATH=$PATH:/usr/sbin
hash nginx curl rackbook

# Servers may log their keys, so their logs go beside the run folder and not into it.
logs=outputs/job-$SLURM_JOB_ID-servers
mkdir -p "$logs"

stop() {
    # Stop the notebook first, so that it does not measure a server that is shutting down.
    for pid in ${notebook:-} ${proxy:-} ${replicas:-}; do
        kill "$pid" 2>/dev/null && wait "$pid" || true
    done
}
trap stop EXIT

# wait_for ADDRESS PID: wait until the address is healthy. Fail if the process exits first.
wait_for() {
    until curl --silent --fail --noproxy '*' --max-time 5 --output /dev/null "http://$1/health"; do
        if ! kill -0 "$2" 2>/dev/null || ((SECONDS > deadline)); then
            echo "$1 did not become healthy. The last lines of the logs in $logs:" >&2
            tail --lines=5 "$logs"/*.log >&2
            exit 1
        fi
        sleep 1
    done
}

srun --nodes="${#nodes[@]}" --ntasks="${#nodes[@]}" --ntasks-per-node=1 --cpu-bind=none \
    --kill-on-bad-exit --output="$logs/%N.log" bash -c "$server" &
replicas=$!
for node in "${nodes[@]}"; do wait_for "$node:$PORT" "$replicas"; done

cat >"$logs/nginx.conf" <<END
daemon off;
pid nginx.pid;
error_log stderr;
worker_processes 4;
events { worker_connections 16384; }
http {
    log_format replica '\$upstream_addr \$request_method \$uri \$status';
    access_log requests.log replica;
    $(printf '%s_temp_path temp; ' client_body proxy fastcgi uwsgi scgi)
    upstream replicas {
        least_conn;
        zone replicas 1m;  # otherwise each worker would count only its own connections
        $(printf "server %s:$PORT max_fails=0; " "${nodes[@]}")
    }
    server {
        listen $front backlog=4096;
        client_max_body_size 0;
        location / {
            proxy_pass http://replicas;
            proxy_http_version 1.1;
            proxy_buffering off;
            proxy_request_buffering off;
            proxy_next_upstream off;  # a retry would hide a failed replica
            proxy_read_timeout 1h;
        }
    }
}
END
ulimit -n "$(ulimit -Hn)"
nginx -p "$logs/" -c nginx.conf 2>"$logs/nginx.log" &
proxy=$!
wait_for "$front" "$proxy"

options=(--out "outputs/job-$SLURM_JOB_ID" -p "url=${NAME:-${#nodes[@]} replicas}=http://$front")
((gpus == 0)) || options+=(-p "gpus=$gpus")
rackbook run serving "${options[@]}" "$@" &
notebook=$!
wait "$notebook"
