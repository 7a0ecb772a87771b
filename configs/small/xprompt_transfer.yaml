# python run.py fit --config configs/xprompt_transfer.yaml --config configs/small/xprompt_transfer.yaml --data.path=PATH
model:
  init_args:
    backbone:
      name: HuggingFaceTB/SmolLM2-135M
    lr: null
data:
  init_args:
    max_train: 500
    max_validation: 50
    max_test: 60
    batch_tokens: 384
trainer:
  max_steps: 60
  val_check_interval: 30
