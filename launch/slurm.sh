#!/usr/bin/env bash
# A Slurm job that saves before its time limit, requeues itself and resumes:
#
#   sbatch --nodes=2 launch/slurm.sh +experiment=sd_unet_te pipeline=sd15 data.path=/shared/photos
#
# Keep --ntasks-per-node equal to --gpus-per-node. --time must cover the start, some steps, and the 300 s that --signal
# keeps for saving. RUNS (default: runs), CHECKPOINTS, PYTHON and DRY_RUN=1 are as in torchrun.sh.
#SBATCH --job-name=fsdp-trainer
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

job=${SLURM_JOB_ID:?Submit this script with sbatch}
# srun starts the ranks itself, so that Slurm's signal reaches them and their exit status reaches this script.
# shellcheck disable=SC2016  # each task expands these
as_rank='RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=$SLURM_NTASKS_PER_NODE exec "$@"'
command=(
  # Slurm 22.05 to 23.02 would give each rank one core, whatever the job has.
  srun --wait=60 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"}
  bash -c "$as_rank" rank "${PYTHON:-python}" -m trainer
  "output_dir=${RUNS:-runs}/$job" ${CHECKPOINTS:+"checkpoint.dir=${CHECKPOINTS%/}/$job"} "$@"
)
if [[ -n ${DRY_RUN:-} ]]; then
  echo "${command[*]@Q}"
  exit
fi

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=${PORT:-$((20000 + job % 10000))}
status=0
"${command[@]}" || status=$?
if ((status == 75)); then  # stopped by a signal, and saved
  scontrol requeue "$job"
fi
exit "$status"
