# CA-MTL: adapters conditioned on a task embedding, in every layer.
model:
  init_args:
    method:
      class_path: xprops.baselines.CaMtl
      prior_init_args: keep
      init_args:
        layers: null
