#!/usr/bin/env bash
# Runs one study on several nodes of a Slurm cluster. It takes the flags of `entangle run`:
#
#     sbatch experiments/study.sbatch --config=paper:resnet18,cifar10 --workdir=runs/paper
#
# Activate Entangle's environment first. To go on after the time limit, submit the same line again.
#SBATCH --job-name=entangle
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --requeue

exec srun --kill-on-bad-exit=1 entangle run --distributed "$@"
