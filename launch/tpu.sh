#!/usr/bin/env bash
# Runs a job on every host of a TPU VM or pod slice, from a machine that has gcloud:
#
#   TPU=my-tpu ZONE=us-east5-a JOB_ID=first RUNS=/shared/runs launch/tpu.sh +experiment=sd_unet_te pipeline=sd15 ...
#
# Each host needs this package with its `tpu` extra, in the checkout CHECKOUT (default: fsdp-trainer, under the home
# folder), and must see the same RUNS and data. JOB_ID, PYTHON and DRY_RUN=1 are as in torchrun.sh.
# HOSTS, the hosts' internal addresses separated by semicolons, is asked of gcloud unless it is set.
set -euo pipefail

tpu=("${TPU:?Set TPU to the name of the TPU}" --zone="${ZONE:?Set ZONE to the zone of the TPU}")
: "${JOB_ID:?Set JOB_ID to a name for this run}"
hosts=${HOSTS:-$(gcloud compute tpus tpu-vm describe "${tpu[@]}" --format='value(networkEndpoints[].ipAddress)')}
IFS=';' read -ra addresses <<<"$hosts"
checkout=${CHECKOUT:-fsdp-trainer}
remote=(
  env PJRT_DEVICE=TPU RANKS=1 NODES="${#addresses[@]}" HEAD="${addresses[0]}"
  JOB_ID="$JOB_ID" RUNS="${RUNS:-runs}" PYTHON="${PYTHON:-python3}"
  launch/torchrun.sh backend=xla "$@"
)
command=(gcloud compute tpus tpu-vm ssh "${tpu[@]}" --worker=all --command="cd ${checkout@Q} && ${remote[*]@Q}")
if [[ -n ${DRY_RUN:-} ]]; then
  echo "${command[*]@Q}"
  exit
fi
exec "${command[@]}"
