# python run.py fit --config configs/xprompt_tweets.yaml --data.path=data/tweets.csv
#
# The 20 most followed accounts (X-Prompt, Table 6), with the paper's model and schedule. Untested at this scale.
model:
  class_path: lightning_modules.XPromptModule
  init_args:
    backbone:
      name: facebook/opt-6.7b
    lr: 2e-4
data:
  class_path: datamodules.style.StyleDataModule
  init_args:
    path: data/tweets.csv
    top_authors: 20
    batch_tokens: 8192
trainer:
  max_steps: 6000
  val_check_interval: 250
  callbacks:
    - class_path: callbacks.samples.SampleGenerations
