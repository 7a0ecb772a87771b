# python run.py fit --config configs/props_topic_cnndm.yaml
#
# Summaries that follow a topic (PROPS, section 4.4). Untested at this scale.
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
  class_path: datamodules.topic_cnndm.TopicCnnDmDataModule
  init_args:
    batch_tokens: 16384
    max_validation: 2000
trainer:
  max_steps: 30000
  val_check_interval: 1000
  gradient_clip_val: 0.1
  callbacks:
    - class_path: callbacks.rule_usage.RuleUsage
