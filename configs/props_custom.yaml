# python run.py fit --config configs/props_custom.yaml --data.path=pairs.csv --data.instruction="fix the grammar"
#
# A custom task, from a table with source and target columns. configs/method/props.yaml selects the paper's PROPS.
model:
  class_path: lightning_modules.PropsModule
  init_args:
    backbone:
      name: facebook/bart-base
    method:
      class_path: xprops.props.rule_adapters.PropsAdapter
    chat: auto
    metrics: [exact_match, bleu, chrf, rouge]
data:
  class_path: datamodules.tables.TableDataModule
trainer:
  max_steps: 500
  val_check_interval: 100
  gradient_clip_val: 1.0
  callbacks:
    - class_path: callbacks.rule_usage.RuleUsage
