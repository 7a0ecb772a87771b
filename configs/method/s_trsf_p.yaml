# S-TRSF-P: the experiment's generator with all heads, which is PROPS without rule selection.
model:
  init_args:
    method:
      class_path: xprops.baselines.SharedTransformerPrompt
      prior_init_args: keep
