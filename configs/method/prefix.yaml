# PREFIX: one prefix for all examples, in every layer.
model:
  init_args:
    method:
      class_path: xprops.baselines.Prefix
      prior_init_args: keep
      init_args:
        layers: null
