# python run.py fit --config configs/xprompt_transfer.yaml --data.path=data/GYAFC_Corpus/Entertainment_Music
#
# Zero-shot style transfer (X-Prompt, Table 12). Untested at this scale. For other corpora, name their two styles with
# --data.source and --data.target.
model:
  class_path: lightning_modules.TransferModule
  init_args:
    backbone:
      name: facebook/opt-6.7b
    lr: 2e-4
data:
  class_path: datamodules.transfer.TransferDataModule
  init_args:
    path: data/GYAFC_Corpus/Entertainment_Music
    source: informal
    target: formal
    ood: false
    batch_tokens: 8192
trainer:
  max_steps: 6000
  val_check_interval: 250
  callbacks:
    - class_path: callbacks.samples.SampleGenerations
