# ADAPTER++: ADAPTER, with the conditions concatenated with the input.
model:
  init_args:
    method:
      class_path: xprops.baselines.AdapterPlusPlus
      prior_init_args: keep
      init_args:
        layers: null
