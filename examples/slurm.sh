#!/usr/bin/env bash
# From the checkout, on a file system that all machines see: sbatch examples/slurm.sh [SETTINGS]
# A job that is requeued, or submitted again, resumes from its newest checkpoint.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
set -euo pipefail

first_machine=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun .venv/bin/torchrun --nnodes="$SLURM_NNODES" --nproc_per_node=gpu \
  --rdzv-backend=c10d --rdzv-endpoint="$first_machine:29500" --rdzv-id="$SLURM_JOB_ID" \
  --max-restarts=2 --shutdown-timeout=240 \
  train_ppo.py --recipe gsm8k_grpo "$@"
