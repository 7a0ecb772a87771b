# Each word also has trained keys and values in every layer. It is not in the paper.
model:
  init_args:
    kv_prefix_length: 52
