#!/usr/bin/env bash
# Runs one node of a job. Start it on every node, with the same variables and overrides:
#
#   JOB_ID=first NODES=2 HEAD=node0 launch/torchrun.sh +experiment=sd_unet_te pipeline=sd15 data.path=/shared/photos
#
# JOB_ID      names the run folder, so the same JOB_ID again resumes
# RUNS        where run folders go (default: runs); all nodes must see it, unless CHECKPOINTS is set
# CHECKPOINTS a place such as s3://bucket/runs: checkpoints go to CHECKPOINTS/JOB_ID, and nodes need share no disk
# NODES       (default: 1)
# HEAD, PORT  where the nodes meet (default: localhost, 29500)
# WAIT        seconds that a node waits for the others to start (default: 600)
# RANKS       processes on this node (default: gpu, which is one for each GPU)
# RESTARTS    how often the job starts again from its checkpoint after a rank fails (default: 3)
# ADDRESS     where the others reach this node (default: the address from which it reaches HEAD)
# PYTHON      (default: python)
# DRY_RUN=1   prints the command instead
set -euo pipefail

python=${PYTHON:-python}
command=(
  "$python" -m trainer.distributed.torchrun
  --nnodes="${NODES:-1}" --nproc-per-node="${RANKS:-gpu}" --max-restarts="${RESTARTS:-3}"
  --rdzv-backend=c10d --rdzv-endpoint="${HEAD:-localhost}:${PORT:-29500}" --rdzv-id="${JOB_ID:?Set JOB_ID to a name for this run}"
  --rdzv-conf=join_timeout="${WAIT:-600}" ${ADDRESS:+"--local-addr=$ADDRESS"}
  -m trainer "output_dir=${RUNS:-runs}/$JOB_ID" ${CHECKPOINTS:+"checkpoint.dir=${CHECKPOINTS%/}/$JOB_ID"} "$@"
)
if [[ -n ${DRY_RUN:-} ]]; then
  echo "${command[*]@Q}"
  exit
fi
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
  echo "error: $python is not Python 3.11 or newer. Set PYTHON to the one that has this package." >&2
  exit 2
fi
# After a stop signal, torchrun would give the ranks only 30 s to save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}"
exec "${command[@]}"
