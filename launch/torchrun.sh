#!/usr/bin/env bash
# Runs one node of a job. Start it on every node, with the same variables and overrides:
#
#   JOB_ID=first NODES=2 HEAD=node0 launch/torchrun.sh +experiment=sd_unet_te pipeline=sd15 data.path=/shared/photos
#
# JOB_ID      names the run folder, so the same JOB_ID again resumes
# RUNS        where run folders go; all nodes must see it (default: runs)
# NODES       (default: 1)
# HEAD, PORT  where the nodes meet (default: localhost, 29500)
# RANKS       processes on this node (default: gpu, which is one for each GPU)
# RESTARTS    how often the job starts again from its checkpoint after a rank fails (default: 3)
# ADDRESS     where the others reach this node (default: the address from which it reaches HEAD)
# PYTHON      (default: python)
# DRY_RUN=1   prints the command instead
set -euo pipefail

command=(
  "${PYTHON:-python}" -m trainer.backends.torchrun
  --nnodes="${NODES:-1}" --nproc-per-node="${RANKS:-gpu}" --max-restarts="${RESTARTS:-3}"
  --rdzv-backend=c10d --rdzv-endpoint="${HEAD:-localhost}:${PORT:-29500}" --rdzv-id="${JOB_ID:?Set JOB_ID to a name for this run}"
  ${ADDRESS:+"--local-addr=$ADDRESS"}
  -m trainer "output_dir=${RUNS:-runs}/$JOB_ID" "$@"
)
if [[ -n ${DRY_RUN:-} ]]; then
  echo "${command[*]@Q}"
  exit
fi
# After a stop signal, torchrun would give the ranks only 30 s to save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}"
exec "${command[@]}"
