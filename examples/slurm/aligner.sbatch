#!/usr/bin/env bash
# MWPO in NeMo-Aligner. With IMAGE, that of docker/aligner.Dockerfile, it runs there through Pyxis.
# It requeues itself as train.sbatch does.
#   8B:  IMAGE=/shared/aligner.sqsh sbatch aligner.sbatch /shared/mwpo-8b /shared/8b.nemo /shared/pairs.jsonl
#   70B: the same with --nodes=8, and 70b as the last argument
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

output=${1:?usage: sbatch aligner.sbatch OUTPUT_DIR MODEL.nemo DATA [8b|70b [KEY=VALUE...]]}
case ${4:-8b} in
  8b) settings=(model.tensor_model_parallel_size=2) ;;
  70b) settings=(model.tensor_model_parallel_size=8 model.pipeline_model_parallel_size=4) ;;
  *) echo "The size must be 8b or 70b." >&2; exit 2 ;;
esac
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK # In Slurm 22.05, srun does not take it from sbatch.
settings+=(
  method=mwpo "pretrained_checkpoint.restore_from_path=$2" "model.data.data_prefix={train: [$3]}"
  model.data.validation_size=1000 model.data.seq_length=2048 model.sequence_parallel=true model.global_batch_size=128
  model.optim.lr=5e-7 model.optim.sched.min_lr=0 model.optim.sched.constant_steps=0
  "exp_manager.explicit_log_dir=$output" "cache_dir=$(dirname "$output")/cache"
)
declare -A given # The last value of each key counts.
for setting in "${settings[@]}" "${@:5}"; do given[${setting%%=*}]=$setting; done

srun --kill-on-bad-exit ${IMAGE:+"--container-image=$IMAGE" --container-mounts=/shared:/shared} \
  nemo-mwpo aligner "${given[@]}"
[[ -f $output/checkpoints/megatron_gpt.nemo ]] || scontrol requeue "$SLURM_JOB_ID"
