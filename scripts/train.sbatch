#!/usr/bin/env bash
# Trains on Slurm, saves before the time limit, and queues itself again. Submit it from the project's folder.
#
#   sbatch scripts/train.sbatch --config=configs/wmt14_en_de_base.py --workdir=/shared/runs/base \
#     --config.data.dir=/shared/tfds --config.data.cache_dir=/shared/cache
#
# One task a node, as here, and one task a GPU both use every GPU.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@180
#SBATCH --requeue
#SBATCH --open-mode=append

srun .venv/bin/python train.py "$@"
code=$?
if [[ "$code" == 75 ]]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$code"
