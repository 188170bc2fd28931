#!/usr/bin/env bash
# Runs a job on every host of a TPU VM or pod slice, from a machine that has gcloud:
#
#   TPU=my-tpu ZONE=us-east5-a JOB_ID=first CHECKPOINTS=gs://bucket/runs launch/tpu.sh +experiment=sd_unet_te ...
#
# Each host needs the checkout CHECKOUT (default: fsdp-trainer, under the home folder), with the `tpu` and `gcs` extras
# installed in its .venv: a TPU VM's own Python is too old. PYTHON names another one.
# JOB_ID, RUNS, CHECKPOINTS and DRY_RUN=1 are as in torchrun.sh.
# HOSTS, the hosts' internal addresses separated by semicolons, is asked of gcloud unless it is set.
set -euo pipefail

tpu=("${TPU:?Set TPU to the name of the TPU}" --zone="${ZONE:?Set ZONE to the zone of the TPU}")
: "${JOB_ID:?Set JOB_ID to a name for this run}"
hosts=${HOSTS:-$(gcloud compute tpus tpu-vm describe "${tpu[@]}" --format='value(networkEndpoints[].ipAddress)')}
IFS=';' read -ra addresses <<<"$hosts"
checkout=${CHECKOUT:-fsdp-trainer}
remote=(
  env PJRT_DEVICE=TPU RANKS=1 NODES="${#addresses[@]}" HEAD="${addresses[0]}"
  JOB_ID="$JOB_ID" RUNS="${RUNS:-runs}" CHECKPOINTS="${CHECKPOINTS:-}" PYTHON="${PYTHON:-python3}"
  launch/torchrun.sh backend=xla "$@"
)
on_host="cd ${checkout@Q} && PATH=\$PWD/.venv/bin:\$PATH ${remote[*]@Q}"
command=(gcloud compute tpus tpu-vm ssh "${tpu[@]}" --worker=all --command="$on_host")
if [[ -n ${DRY_RUN:-} ]]; then
  echo "${command[*]@Q}"
  exit
fi
exec "${command[@]}"
