# python run.py fit --config configs/xprompt_sheldon.yaml --data.path=data/transcripts
#
# Sheldon Cooper's lines (X-Prompt, Table 4). Add speakers with --data.authors=[Sheldon,Penny]. Untested at this scale.
model:
  class_path: lightning_modules.XPromptModule
  init_args:
    backbone:
      name: facebook/opt-6.7b
    lr: 2e-4
data:
  class_path: datamodules.style.StyleDataModule
  init_args:
    path: data/transcripts
    authors: [Sheldon]
    batch_tokens: 8192
trainer:
  max_steps: 6000
  val_check_interval: 250
  callbacks:
    - class_path: callbacks.samples.SampleGenerations
