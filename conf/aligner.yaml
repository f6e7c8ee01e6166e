# `nemo-mwpo aligner`. The keys are NeMo-Aligner 0.7's, and so are their defaults, so that a command written for its
# own script trains the same way here. Comments mark the exceptions. Any setting of the .nemo can be given
# under `model` as well. `--help` shows the comment on a key's line as its meaning.

pretrained_checkpoint:
  restore_from_path: null # The starting model, a .nemo

# These two are ours, and mean what they do in `nemo-mwpo train`.
accept_changed_data: false
train: {restart: false}

trainer:
  num_nodes: null # If null, the launcher's, or 1. Differs from NeMo-Aligner.
  devices: null # Processes on each node, likewise
  accelerator: auto # Follows `backend`. Differs from NeMo-Aligner.
  precision: bf16 # bf16 or 32
  max_time: null # Save and stop after this long, as DD:HH:MM:SS
  dpo:
    max_epochs: 1 # Passes over the training pairs
    max_steps: -1 # End after this many steps; -1 for no limit
    val_check_interval: 0.1 # Steps between validations, or a share of an epoch
    save_interval: 100 # Steps between checkpoints
    limit_train_batches: 1.0 # The share, or number, of the training batches to use
    limit_val_batches: 1.0 # The same for validation
    gradient_clip_val: 1.0 # The gradient's largest norm
  # Lightning only sets the job up; these hand it the values above and keep it out of the way.
  max_epochs: ${trainer.dpo.max_epochs}
  max_steps: ${trainer.dpo.max_steps}
  gradient_clip_val: ${trainer.dpo.gradient_clip_val}
  logger: false
  enable_checkpointing: false
  use_distributed_sampler: false

precision: ${trainer.precision}

model:
  mcore_gpt: true
  megatron_amp_O2: true # bf16 weights, with float32 master weights
  seed: 1234 # The random seed
  global_batch_size: 64 # Pairs in a step, over all devices
  micro_batch_size: 1 # Pairs in a forward pass

  dpo:
    # Null leaves these four to the method. Differs from NeMo-Aligner.
    preference_loss: null # The same as `method`
    ref_policy_kl_penalty: null # The same as `method.beta`
    preference_average_log_probs: null # The same as `method.average_log_probs`
    gt_reward_scale: null # The same as `method.reward_scale`
    preference_loss_weight: 1 # Multiplies the preference loss
    sft_loss_weight: 0 # Adds this multiple of the chosen response's SFT loss
    sft_average_log_probs: null # If null, as the method does. Differs from NeMo-Aligner.
    log_prob_forward_micro_batch_size: ${model.micro_batch_size}
    reference: null # Added here: the same as `reference.name`, and it may be a .nemo
    tiled_head: null # Added here: compute logits in tiles. If null, on without Transformer Engine.

  data:
    data_prefix: null # The pairs, as {train: [FILE], validation: [FILE]}
    data_impl: jsonl # jsonl, or packed_jsonl for several pairs in each sequence
    splits_string: null # Not supported: use model.data.validation_size
    seq_length: ${model.encoder_seq_length} # The limit for a prompt and one response
    pad_length_to_multiple_of: null
    default_chosen_reward: 1.0 # For the RPO methods, where the data has no rewards
    default_rejected_reward: 0.0 # Likewise
    num_workers: 0
    skip_warmup: true
    index_mapping_dir: null
    reset_position_ids: false
    reset_attention_mask: false
    eod_mask_loss: false

  optim:
    name: distributed_fused_adam # adamw where Apex is missing. Differs from NeMo-Aligner.
    lr: 9.0e-6 # The peak learning rate
    betas: [0.9, 0.98]
    weight_decay: 0.1
    sched: {name: CosineAnnealing, warmup_steps: 10, constant_steps: 1000, min_lr: 9.0e-7}
    bucket_cap_mb: 200
    contiguous_grad_buffer: true
    overlap_grad_sync: false
    overlap_param_sync: false

  peft:
    peft_scheme: none # lora trains adapters; none, all weights
    restore_from_path: null
    restore_from_ckpt: {checkpoint_dir: null, checkpoint_name: null}
    lora_tuning:
      target_modules: [attention_qkv]
      adapter_dim: 32
      adapter_dropout: 0.0
      column_init_method: xavier
      row_init_method: zero
      layer_selection: null
      weight_tying: false
      position_embedding_strategy: null

  # What the run that made the .nemo used must not carry over into this one.
  overwrite_base_config:
    optim: true
    peft: true
    data: {data_prefix: true}

exp_manager:
  explicit_log_dir: results # The run's folder. Differs from NeMo-Aligner, whose default is at the root.
  exp_dir: null
  name: megatron_gpt
  max_time_per_run: ${trainer.max_time}
  resume_if_exists: true # The same command resumes
  resume_ignore_no_checkpoint: true
  resume_from_checkpoint: null
  create_wandb_logger: false # Log to Weights & Biases
  wandb_logger_kwargs: {project: nemo_aligner_dpo, name: null}
  create_checkpoint_callback: true
  checkpoint_callback_params:
    monitor: val_loss
    mode: min
    save_top_k: 3 # How many of the best checkpoints stay
    filename: megatron_gpt--{${.monitor}:.3f}-{step}-{consumed_samples}-{epoch}
    save_nemo_on_train_end: true # Write the final .nemo
    always_save_nemo: false # Write a .nemo with each checkpoint
    model_parallel_size: null
