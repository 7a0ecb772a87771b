seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks:
  - class_path: callbacks.rule_usage.RuleUsage
    init_args:
      max_conditions: 24
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 6
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: 3
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: false
  use_distributed_sampler: false
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: props_hidden_states
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: lightning_modules.PropsModule
  init_args:
    method:
      class_path: xprops.props.generator.Props
      init_args:
        layers: null
        kinds:
        - encoder
        - decoder
        - cross
        prompt_length: 3
        width: 4
        rules: 2
        depth: 2
        max_condition_tokens: 16
        hidden_states: true
        k: null
        noise: 1.0
        balance: 0.1
    metrics:
    - exact_match
    - bleu
    - rouge
    select_by: loss
    label_smoothing: 0.0
    max_source_tokens: 32
    max_target_tokens: 32
    decoding:
      max_tokens: 5
      beams: 1
      top_p: null
      temperature: 1.0
      length_penalty: 1.0
      no_repeat_ngram: 0
    backbone:
      name: bart
      revision: null
      dtype: float32
      quantization: null
      activation_checkpointing: false
      trust_remote_code: false
    lr: null
    warmup: 0.1
    weight_decay: 0.0
    optimizer: adamw
    start_from: null
data:
  class_path: datamodules.tables.TableDataModule
  init_args:
    path: tasks.csv
    source_column: null
    target_column: null
    instruction: null
    condition_columns:
    - instruction
    languages: null
    hub_config: null
    tasks: null
    validation_share: 0.05
    test_share: 0.12
    encoding: null
    temperature: 1.0
    max_unwritable: 0.2
    batch_tokens: 50
    eval_batch_tokens: 8192
    split_seed: 0
    max_train: null
    max_validation: null
    max_test: null
ckpt_path: null
checkpoint_minutes: 10.0
