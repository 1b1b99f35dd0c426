#!/usr/bin/env bash
# Runs a job file on every GPU of an allocation, and requeues itself when its time runs out.
#
#     sbatch --nodes=4 --time=2:00:00 cluster/distgemm.sbatch jobs.yaml [flags of `distgemm run`]
#
# --exclusive takes all of a node's GPUs. Add --gpus-per-node, --partition or --account if your
# site wants them. The signal comes 3 to 4 minutes before the end, so ask for more time than that.
#SBATCH --job-name=distgemm
#SBATCH --time=4:00:00
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

# Settings. Change them here, or set them in the environment of sbatch.
JOBS=${1:-${JOBS:-jobs.yaml}}
DISTGEMM=${DISTGEMM:-distgemm}         # the program, such as /shared/venv/bin/distgemm
BACKEND=${BACKEND:-auto}               # cuda refuses to go on without GPUs
WORKERS_PER_NODE=${WORKERS_PER_NODE:-} # by default one for each GPU
INTERFACE=${INTERFACE:-}               # such as ib0; by default the one with the host's name
SHARED_DIR=${SHARED_DIR:-$PWD}         # seen by every node; holds the credentials meanwhile
WAIT_SECONDS=${WAIT_SECONDS:-300}      # for all nodes to start their workers
MOST_REQUEUES=${MOST_REQUEUES:-20}
DASHBOARD=${DASHBOARD:-}               # its [HOST:]PORT; by default on the first node's loopback
PAGE_DIR=${PAGE_DIR-$SHARED_DIR}       # gets each attempt's HTML report; empty for none

set -uo pipefail
flags=("${@:2}") restarts=${SLURM_RESTART_COUNT:-0} out_of_time='' stopping='' step='' services=()

say() { echo "distgemm.sbatch: $*" >&2; }

stop() {
    stopping=1
    [[ -z $step ]] || kill -TERM "$step" 2>/dev/null
}

# A trap runs only between commands, so each long one is waited for in the background.
attend() {
    [[ -z $stopping ]] || return 75
    "$@" &
    step=$!
    [[ -z $stopping ]] || stop
    local ended
    while kill -0 "$step" 2>/dev/null; do wait "$step"; done
    wait "$step"
    ended=$? step=
    ((ended == 0)) || [[ -z $stopping ]] || ended=75
    return "$ended"
}

# Ends the wait for the cluster as soon as a part of it has failed to start.
# shellcheck disable=SC2317
await_cluster() {
    "$DISTGEMM" cluster wait --hosts "$SLURM_JOB_NUM_NODES" --wait-seconds "$WAIT_SECONDS" "$file" &
    local waiting=$! service
    trap 'kill "$waiting"' TERM
    while kill -0 "$waiting" 2>/dev/null; do
        for service in "${services[@]}"; do
            kill -0 "$service" 2>/dev/null || { kill "$waiting" && return 2; }
        done
        sleep 0.2
    done
    wait "$waiting"
}

work() {
    local page=$PAGE_DIR/distgemm-$SLURM_JOB_ID-$((restarts + 1)).html
    [[ -z $PAGE_DIR ]] || flags=(--report "$page" "${flags[@]}")
    # A bad file fails here, before any worker starts.
    attend "$DISTGEMM" run --dry-run "${flags[@]}" -- "$JOBS" >/dev/null || return

    local listen=(--host auto) joining=(--backend "$BACKEND" --wait-seconds "$WAIT_SECONDS")
    [[ -z $INTERFACE ]] || listen=(--interface "$INTERFACE") joining+=(--interface "$INTERFACE")
    [[ -z $WORKERS_PER_NODE ]] || joining+=(--workers "$WORKERS_PER_NODE")
    [[ -z $DASHBOARD ]] || listen+=(--dashboard-address "$DASHBOARD")
    "$DISTGEMM" cluster --scheduler-file "$file" --workers 0 "${listen[@]}" &
    services+=($!)
    srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \
        --cpu-bind=none --export=ALL --wait=0 --kill-on-bad-exit=0 \
        "$DISTGEMM" cluster join "${joining[@]}" "$file" &
    services+=($!)

    attend await_cluster || return
    attend "$DISTGEMM" run --scheduler "$file" "${flags[@]}" -- "$JOBS"
}

tear_down() {
    if [[ ! -e $file ]] || ! timeout 60 "$DISTGEMM" cluster stop "$file"; then
        ((${#services[@]} == 0)) || kill -TERM "${services[@]}" 2>/dev/null
    fi
    for _ in {1..100}; do
        [[ -n $(jobs -pr) ]] || break
        sleep 0.2
    done
    rm -rf -- "$directory"
}

trap 'out_of_time=1; stop' USR1
trap stop TERM # from scancel or pre-emption, after which Slurm itself decides what follows

directory=$(mktemp -d -- "$SHARED_DIR/.distgemm-$SLURM_JOB_ID.XXXXXX") || exit 2
file=$(realpath -- "$directory")/scheduler.json
say "attempt $((restarts + 1)) on $SLURM_JOB_NODELIST"
work
status=$?
tear_down

if ((status == 75)) && [[ -n $out_of_time ]]; then
    if ((restarts < MOST_REQUEUES)); then
        say "out of time; progress is saved, and the job is requeued"
        scontrol requeue "$SLURM_JOB_ID" || say "Slurm refuses that; submit the job again to go on"
    else
        say "out of time again after $restarts requeues; submit the job again to go on"
    fi
fi
exit "$status"
