# MAM: a short prefix and parallel feed-forward adapters in every layer, with the conditions concatenated with the input.
model:
  init_args:
    method:
      class_path: xprops.baselines.Mam
      prior_init_args: keep
      init_args:
        layers: null
        prompt_length: 30
        width: 32
