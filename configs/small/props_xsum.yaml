# python run.py fit --config configs/props_xsum.yaml --config configs/small/props_xsum.yaml --data.path=PATH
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
    test_share: 0.2
    max_train: 2000
    max_validation: 50
    max_test: 500
    batch_tokens: 2048
trainer:
  max_steps: 300
  val_check_interval: 100
