# LoRA through PEFT on the linear layers of every block, with the conditions concatenated with the input.
model:
  init_args:
    method:
      class_path: xprops.baselines.Lora
      prior_init_args: keep
      init_args:
        layers: null
