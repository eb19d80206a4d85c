#!/bin/bash
# Runs a plan inside one allocation: sbatch slurm.sbatch PLAN [OPTIONS]
# Beforehand, on a node with internet: orchestrator fetch PLAN [OPTIONS]
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=16
#SBATCH --gpus=4
#SBATCH --mem=128G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Three minutes before the limit, to this script alone: Ray has to live on while the trainings save.
#SBATCH --signal=B:USR1@180

export HF_HUB_OFFLINE=1
orchestrator run "$@" &
launch=$!
trap 'kill -USR1 "$launch"' USR1 TERM

# A signal ends `wait` early, while the launch is still saving.
while kill -0 "$launch" 2>/dev/null; do wait "$launch"; done
wait "$launch"
code=$?

if [ "$code" -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
