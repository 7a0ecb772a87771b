# For xprompt_transfer: train the word to rewrite synthetic drafts of its own texts. It is not in the paper.
model:
  init_args:
    kv_prefix_length: 52
    kv_prefix_lr: 0.02
    rewrite_share: 4
    template_augmentation: false
    content_augmentation: false
