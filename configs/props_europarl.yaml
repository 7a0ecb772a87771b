# python run.py fit --config configs/props_europarl.yaml
#
# Ten directions trained jointly (PROPS, section 4.3). Untested at this scale.
# Few-shot: --data.max_train=50 or 500. Bridge: --data.held_out=[fr-de]. facebook/mbart-large-50 works too.
model:
  class_path: lightning_modules.PropsModule
  init_args:
    backbone:
      name: facebook/mbart-large-cc25
    method:
      class_path: xprops.props.generator.Props
      init_args:
        layers: [0, 1, 2, -3, -2, -1]
        prompt_length: 50
        rules: 16
        width: 1024
        depth: 1
    lr: 3e-4
    label_smoothing: 0.1
    metrics: [bleu, chrf]
    max_source_tokens: 70
    max_target_tokens: 70
    decoding:
      max_tokens: 70
      beams: 3
data:
  class_path: datamodules.europarl.EuroparlDataModule
  init_args:
    batch_tokens: 16384
    max_train: 1000000
    max_validation: 500
    max_test: 100000
trainer:
  max_steps: 50000
  val_check_interval: 1000
  gradient_clip_val: 0.1
  callbacks:
    - class_path: callbacks.rule_usage.RuleUsage
