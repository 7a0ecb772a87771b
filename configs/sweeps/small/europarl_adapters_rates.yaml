# python run.py sweep configs/sweeps/small/europarl_adapters_rates.yaml --data.path=PATH
#
# Three trials for each method, on half of the steps. Only the validation split is evaluated.
name: small_europarl_adapters_rates
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, small_europarl_adapters_rates, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: props_europarl}
  small: {value: props_europarl}
  row:
    values:
      - {method: props_adapter, model.lr: 1.5e-3}
      - {method: props_adapter, model.lr: 3.0e-3}
      - {method: props_adapter, model.lr: 6.0e-3}
      - {method: adapter_pp, model.lr: 1.5e-3, model.method.bottleneck: 88}
      - {method: adapter_pp, model.lr: 3.0e-3, model.method.bottleneck: 88}
      - {method: adapter_pp, model.lr: 6.0e-3, model.method.bottleneck: 88}
      - {method: lora, model.lr: 1.5e-3}
      - {method: lora, model.lr: 3.0e-3}
      - {method: lora, model.lr: 6.0e-3}
      - {method: mam, model.lr: 1.0e-3}
      - {method: mam, model.lr: 3.0e-3}
      - {method: mam, model.lr: 3.0e-3, model.method.scale: 1}
      - {method: props, model.lr: 3.0e-3, model.method.width: 104}
      - {method: props, model.lr: 6.0e-3, model.method.width: 104}
      - {method: props, model.lr: 1.2e-2, model.method.width: 104}
  data.max_validation: {value: 32}
  model.label_smoothing: {value: 0}
  data.batch_tokens: {value: 256}
  model.select_by: {value: loss}
  trainer.gradient_clip_val: {value: 1}
  trainer.max_steps: {value: 40}
  trainer.val_check_interval: {value: 40}
  trainer.limit_test_batches: {value: 0}
