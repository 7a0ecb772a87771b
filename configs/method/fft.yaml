# FFT: full fine-tuning of the backbone, with the default learning rate of that method.
model:
  init_args:
    method:
      class_path: xprops.baselines.FullTuning
      prior_init_args: keep
    lr: null
