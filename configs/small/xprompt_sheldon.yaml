# python run.py fit --config configs/xprompt_sheldon.yaml --config configs/small/xprompt_sheldon.yaml --data.path=PATH
model:
  init_args:
    backbone:
      name: HuggingFaceTB/SmolLM2-135M
    lr: null
data:
  init_args:
    max_characters: 300
    max_train: 1000
    max_validation: 200
    max_test: 300
    batch_tokens: 384
trainer:
  max_steps: 160
  val_check_interval: 80
