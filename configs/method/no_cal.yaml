# X-Prompt without context-augmented learning: the first template only, and no keyword.
model:
  init_args:
    kv_prefix_length: 0
    rewrite_share: 0
    decoding:
      guidance_scale: 1
      guidance_target: style
    template_augmentation: false
    content_augmentation: false
