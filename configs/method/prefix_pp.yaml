# PREFIX++: PREFIX, with the conditions joined to the input.
model:
  init_args:
    method:
      class_path: xprops.baselines.PrefixPlusPlus
      prior_init_args: keep
      init_args:
        layers: null
