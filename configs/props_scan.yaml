# python run.py fit --config configs/props_scan.yaml --data.split=add_jump
#
# Input composition (PROPS, section 4.2). Untested at this scale. MCD splits need --data.path to the published files.
model:
  class_path: lightning_modules.PropsModule
  init_args:
    backbone:
      name: google-t5/t5-base
    method:
      class_path: xprops.props.generator.Props
      init_args:
        width: 512
    metrics: [exact_match]
    max_source_tokens: 32
    max_target_tokens: 96
    decoding:
      max_tokens: 96
data:
  class_path: datamodules.scan.ScanDataModule
  init_args:
    batch_tokens: 4096
trainer:
  max_steps: 10000
  val_check_interval: 500
  gradient_clip_val: 1.0
  callbacks:
    - class_path: callbacks.rule_usage.RuleUsage
