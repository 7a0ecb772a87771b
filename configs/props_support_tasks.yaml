# python run.py fit --config configs/props_support_tasks.yaml
#
# Trains on three support tasks and tests zero-shot on summaries (PROPS, section 4.5). Untested at this scale.
# For few-shot metrics, rerun in a new directory with --model.start_from=FIRST_RUN --data.shots=50 and few steps.
model:
  class_path: lightning_modules.PropsModule
  init_args:
    backbone:
      name: facebook/bart-large
    method:
      class_path: xprops.props.generator.Props
      init_args:
        layers: [0, 1, -2, -1]
        prompt_length: 100
        rules: 16
        width: 1024
    lr: 3e-4
    label_smoothing: 0.2
    metrics: [rouge, meteor]
    max_source_tokens: 512
    max_target_tokens: 62
    decoding:
      max_tokens: 62
      beams: 6
      no_repeat_ngram: 3
data:
  class_path: datamodules.support_tasks.SupportTasksDataModule
  init_args:
    temperature: 2.0
    batch_tokens: 16384
    max_validation: 500
trainer:
  max_steps: 20000
  val_check_interval: 1000
  gradient_clip_val: 0.1
  callbacks:
    - class_path: callbacks.rule_usage.RuleUsage
