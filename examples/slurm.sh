#!/usr/bin/env bash
# From the checkout, on a file system that all machines see: sbatch examples/slurm.sh [SETTINGS]
# Ten minutes before its time is up, the job saves and goes back into the queue. It then resumes.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

save_and_requeue() {
  scancel --signal=TERM "$SLURM_JOB_ID"  # which goes to torchrun, and not to this script
  wait || true
  scontrol requeue "$SLURM_JOB_ID"
}
trap save_and_requeue USR1

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540
first_machine=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun --kill-on-bad-exit=1 .venv/bin/torchrun \
  --nnodes="$SLURM_NNODES" --nproc_per_node="${RANKS:-gpu}" \
  --rdzv-backend=c10d --rdzv-endpoint="$first_machine:29500" --rdzv-id="$SLURM_JOB_ID" \
  --max-restarts=2 train_ppo.py --recipe gsm8k_grpo "$@" &
wait $!  # a trap does not interrupt a command in the foreground
