#!/usr/bin/env bash
# Runs each seed of a study as one task of a Slurm job array. It takes a folder, and then the flags
# of `entangle run`. A second job pools the seeds once all have finished:
#
#     job=$(sbatch --parsable experiments/seeds.sbatch runs/paper --config=paper:resnet18,cifar10)
#     sbatch --dependency=afterok:$job --wrap='entangle pool runs/paper/seed-* --workdir=runs/paper/all'
#
# Activate Entangle's environment first. For other seeds, pass sbatch another --array. To go on
# after the time limit, submit the same lines again.
#SBATCH --job-name=entangle
#SBATCH --array=0-4
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue

seed=${SLURM_ARRAY_TASK_ID:?Submit this with sbatch.}
exec entangle run "${@:2}" --config.seed="$seed" --workdir="${1:?Name a folder.}/seed-$seed"
