#!/usr/bin/env bash
# Runs a recipe's script on every machine of a Slurm job. From the project's folder, on a shared file system:
#
#   sbatch launch/slurm.sbatch launch/trance.sh --output_dir runs/trance --resume_from_checkpoint auto
#
# With `auto`, a job that is queued again goes on from its newest whole checkpoint.
#
#SBATCH --job-name=vlm-grpo
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=48:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if (($# == 0)); then
    echo "usage: sbatch launch/slurm.sbatch launch/NAME.sh [flags]" >&2
    exit 2
fi
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MACHINES=$SLURM_JOB_NUM_NODES
export MAIN_IP=${MAIN_IP:-${hosts%%$'\n'*}}
export MAIN_PORT=${MAIN_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# In some versions of Slurm, srun does not inherit --cpus-per-task, and would give all of a machine's ranks one CPU.
cpus=${SLURM_CPUS_PER_TASK:+--cpus-per-task=$SLURM_CPUS_PER_TASK}

# One launcher a machine. SLURM_NODEID is set in each task, so it is read there.
exec srun --ntasks-per-node=1 $cpus --kill-on-bad-exit=1 bash -c 'MACHINE_RANK=$SLURM_NODEID exec "$@"' launcher "$@"
