# python run.py sweep configs/sweeps/small/scan_adapters_rates.yaml --data.path=PATH
#
# Two learning rates for each adapter method, on a quarter of the steps. Only the validation split is evaluated.
name: small_scan_adapters_rates
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, small_scan_adapters_rates, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: props_scan}
  small: {value: props_scan}
  row:
    values:
      - {method: props_adapter, model.lr: 1.5e-3}
      - {method: props_adapter, model.lr: 3.0e-3}
      - {method: adapter_pp, model.lr: 1.5e-3, model.method.bottleneck: 88}
      - {method: adapter_pp, model.lr: 3.0e-3, model.method.bottleneck: 88}
      - {method: lora, model.lr: 1.5e-3}
      - {method: lora, model.lr: 3.0e-3}
      - {method: mam, model.lr: 1.5e-3, model.method.scale: 1}
      - {method: mam, model.lr: 3.0e-3, model.method.scale: 1}
  data.split: {value: mcd1}
  data.max_validation: {value: 100}
  data.batch_tokens: {value: 256}
  model.select_by: {value: loss}
  trainer.gradient_clip_val: {value: 1}
  trainer.max_steps: {value: 60}
  trainer.val_check_interval: {value: 60}
  trainer.limit_test_batches: {value: 0}
