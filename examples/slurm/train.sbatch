#!/usr/bin/env bash
# HyPO on Llama 3 with `train`. Fifteen minutes before its time is up, the job saves, exits and requeues itself.
#   8B:  sbatch train.sbatch /shared/hypo-8b
#   70B: sbatch --nodes=8 train.sbatch /shared/hypo-70b 70b
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
# Many clusters give a task only one core unless asked for more.
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
trap 'exit 143' TERM # After scancel or pre-emption: wait while the processes save, and leave any requeue to Slurm.

output=${1:?usage: sbatch train.sbatch OUTPUT_DIR [8b|70b [KEY=VALUE...]]}
case ${2:-8b} in
  8b) settings=(parallel.tensor=2) ;;
  70b) settings=(model.name=meta-llama/Meta-Llama-3-70B-Instruct reference.name=null parallel.tensor=8 parallel.pipeline=4) ;;
  *) echo "The size must be 8b or 70b." >&2; exit 2 ;;
esac
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK # In Slurm 22.05, srun does not take it from sbatch.
settings+=(recipe=hypo_llama3_instruct parallel.sequence=true "output_dir=$output" "cache_dir=$(dirname "$output")/cache")
declare -A given # The last value of each key counts.
for setting in "${settings[@]}" "${@:3}"; do given[${setting%%=*}]=$setting; done

srun --kill-on-bad-exit nemo-mwpo train "${given[@]}"
[[ -d $output/model ]] || scontrol requeue "$SLURM_JOB_ID"
