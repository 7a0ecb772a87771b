# A soft prompt for each author, trained without a template (X-Prompt, Tables 2, 11 and 15).
model:
  init_args:
    kv_prefix_length: 0
    rewrite_share: 0
    decoding:
      guidance_scale: 1
      guidance_target: style
    content_augmentation: false
    templates:
      train: ["{word}"]
      validation: "{word} The keyword of the following text is {keyword}:"
      test: "{word} The keyword of the following text is {keyword}:"
      instruct: "{word} Here is a text {instruction}:"
