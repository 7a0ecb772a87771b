# python run.py fit --config configs/xprompt_tweets.yaml --config configs/small/xprompt_tweets.yaml --data.path=PATH
model:
  init_args:
    backbone:
      name: HuggingFaceTB/SmolLM2-135M
    lr: null
data:
  init_args:
    top_authors: 4
    max_train: 400
    max_validation: 50
    max_test: 75
    batch_tokens: 384
trainer:
  max_steps: 160
  val_check_interval: 80
