# python run.py fit --config configs/xprompt_custom.yaml --data.path=texts.csv
#
# A custom style corpus, with a backbone small enough for a laptop.
model:
  class_path: lightning_modules.XPromptModule
  init_args:
    backbone:
      name: HuggingFaceTB/SmolLM2-135M
    kv_prefix_length: 52
    rewrite_share: 0.1
    chat: auto
    decoding:
      max_tokens: null
      top_p: 0.9
      guidance_scale: 2
      guidance_target: content
data:
  class_path: datamodules.style.StyleDataModule
  init_args:
    multiline: true
    keywords:
      method: rarest
    keep_links: auto
    max_characters: 1500 # about 350 tokens of English: a whole email, or one step's share of a longer document
    max_train: 1000
    max_validation: 50
    max_test: 100
    batch_tokens: 512
trainer:
  max_steps: 200
  val_check_interval: 25 # a KV prefix can overfit a small corpus, and the best checkpoint is exported
  callbacks:
    - class_path: callbacks.samples.SampleGenerations
