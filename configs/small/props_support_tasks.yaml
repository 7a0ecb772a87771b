# python run.py fit --config configs/props_support_tasks.yaml --config configs/small/props_support_tasks.yaml --data.path=PATH
model:
  init_args:
    backbone:
      name: facebook/bart-base
    method:
      init_args:
        layers: null
        prompt_length: 20
        rules: 8
        width: 256
        depth: 2
    lr: 1e-3
    max_source_tokens: 256
    decoding:
      beams: 3
data:
  init_args:
    max_train: 400
    max_validation: 16
    max_test: 50
    batch_tokens: 2048
trainer:
  max_steps: 40
  val_check_interval: 20
