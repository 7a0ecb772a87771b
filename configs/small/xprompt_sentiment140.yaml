# python run.py fit --config configs/xprompt_sentiment140.yaml --config configs/small/xprompt_sentiment140.yaml --data.path=PATH
model:
  init_args:
    backbone:
      name: HuggingFaceTB/SmolLM2-135M
    lr: null
data:
  init_args:
    top_authors: 40
    min_texts: 5
    max_train: 20
    max_validation: 2
    max_test: 4
    batch_tokens: 384
trainer:
  max_steps: 40
  val_check_interval: 40
