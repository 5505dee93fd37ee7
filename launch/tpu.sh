#!/usr/bin/env bash
# Copies the last commit to every host of a TPU VM or pod, and runs caem there.
#   launch/tpu.sh NAME ZONE --config=anet_cd --workdir=gs://BUCKET/runs/anet_cd ...
# A pod's hosts share no disk, so its run folder must be in a bucket. TFDS_DATA_DIR is passed on.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

if (($# < 3)); then
  echo "Usage: launch/tpu.sh NAME ZONE [caem's arguments]" >&2
  exit 2
fi
name=$1
where=("--zone=$2" --worker=all)
shift 2

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
run git -C "$root" archive --prefix=caem-jax/ "--output=$scratch/caem-jax.tar" HEAD
run gcloud compute tpus tpu-vm scp "$scratch/caem-jax.tar" "$name:" "${where[@]}"
# The stock image has Python 3.10, so uv fetches a newer one.
# shellcheck disable=SC2016
python='python3 -m pip install --quiet --user uv && python3 -m uv python install 3.12 && PYTHON=$(python3 -m uv python find 3.12)'
[[ -z ${TPU_PYTHON:-} ]] || python=PYTHON=$(quoted "$TPU_PYTHON")
remote=$(quoted env CAEM_EXTRAS=tpu,gcs ${TFDS_DATA_DIR:+"TFDS_DATA_DIR=$TFDS_DATA_DIR"} \
  caem-jax/launch/local.sh "$@" --distributed)
run gcloud compute tpus tpu-vm ssh "$name" "${where[@]}" "--command=tar -xf caem-jax.tar && $python $remote"
