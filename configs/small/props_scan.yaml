# python run.py fit --config configs/props_scan.yaml --config configs/small/props_scan.yaml
model:
  init_args:
    backbone:
      name: google-t5/t5-small
    method:
      init_args:
        width: 256
        prompt_length: 4
    lr: 2e-3
data:
  init_args:
    batch_tokens: 768
    max_validation: 300
    max_test: 1000
trainer:
  max_steps: 1000
  val_check_interval: 250
