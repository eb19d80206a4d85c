#!/bin/bash
# What `orchestrator slurm` does, as a script to adapt: sbatch slurm.sbatch PLAN [OPTIONS]
# Beforehand, on a node with internet: orchestrator fetch PLAN [OPTIONS]
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --gres=gpu:4
#SBATCH --mem=128G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Three minutes before the limit, to the driver alone. It lets the trainings save, and requeues the job.
#SBATCH --signal=B:USR1@180

HF_HUB_OFFLINE=1 exec orchestrator run "$@" --address slurm
