# TRSF-P: the experiment's generator with all heads and unshared layers.
model:
  init_args:
    method:
      class_path: xprops.baselines.TransformerPrompt
      prior_init_args: keep
