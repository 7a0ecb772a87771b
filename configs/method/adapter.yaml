# ADAPTER: bottleneck MLPs in every layer.
model:
  init_args:
    method:
      class_path: xprops.baselines.Adapter
      prior_init_args: keep
      init_args:
        layers: null
