#!/usr/bin/env bash
# Trains on a Spot TPU slice, and requests a new slice after each preemption. It ships the last commit.
#
#   ZONE=us-west4-a TYPE=v5litepod-8 scripts/spot_tpu.sh --config=configs/wmt14_en_de_base.py \
#     --workdir=gs://BUCKET/runs/base --config.data.dir=gs://BUCKET/tfds --config.data.cache_dir=gs://BUCKET/cache
set -uo pipefail
: "${ZONE:?set ZONE}" "${TYPE:?set TYPE, such as v5litepod-8}"
NAME="${NAME:-transformer}" RUNTIME="${RUNTIME:-v2-alpha-tpuv5-lite}" POLL="${POLL:-30}"
scratch="$(mktemp -d)"

queued() { gcloud compute tpus queued-resources "$1" "$NAME" --zone="$ZONE" "${@:2}"; }
state() { queued describe --format='value(state.state)'; }
on_workers() { gcloud compute tpus tpu-vm ssh "$NAME" --zone="$ZONE" --worker="$1" --command="$2"; }
release() { queued delete --force --quiet; }

git archive --output="$scratch/code.tar" HEAD || exit 1
# The image's own Python may be older than 3.11.
install='tar xf code.tar --one-top-level && cd code && pip install --quiet uv && python3 -m uv venv --python 3.12 &&
  python3 -m uv pip install --quiet --python .venv --editable . "jax[tpu]"'
# ssh does not tell a worker's exit code from a lost connection, so the code goes to a file.
train="cd code; .venv/bin/python train.py $(printf '%q ' "$@"); echo \$? > ../exit_code"

while true; do
  queued create --node-id="$NAME" --accelerator-type="$TYPE" --runtime-version="$RUNTIME" --spot || exit 1
  trap release EXIT  # Nothing stays on the bill, however this ends.
  until [[ "$(state)" =~ ^(ACTIVE|FAILED|SUSPENDED)$ ]]; do sleep "$POLL"; done
  if [[ "$(state)" == FAILED ]]; then echo "error: the request for $TYPE failed." >&2; exit 1; fi

  gcloud compute tpus tpu-vm scp "$scratch/code.tar" "$NAME": --zone="$ZONE" --worker=all &&
    on_workers all "$install" && on_workers all "$train"
  code="$(on_workers 0 'cat exit_code')"
  # Finished, a mistake, or diverged: a relaunch would change nothing.
  if [[ "$code" =~ ^[023]$ ]]; then exit "$code"; fi
  sleep "$POLL"
  if [[ "$code" != 75 && "$(state)" == ACTIVE ]]; then echo "error: it failed without a preemption." >&2; exit 1; fi
  release
done
