# python run.py fit --config configs/xprompt_sentiment140.yaml --data.path=data/training.1600000.processed.noemoticon.csv
#
# The 800 most active users of Sentiment140 (X-Prompt, Table 6), evaluated in distribution only. Untested at this scale.
model:
  class_path: lightning_modules.XPromptModule
  init_args:
    backbone:
      name: facebook/opt-6.7b
    lr: 2e-4
data:
  class_path: datamodules.style.StyleDataModule
  init_args:
    path: data/training.1600000.processed.noemoticon.csv
    top_authors: 800
    ood: false
    batch_tokens: 8192
trainer:
  max_steps: 6000
  val_check_interval: 250
  callbacks:
    - class_path: callbacks.samples.SampleGenerations
