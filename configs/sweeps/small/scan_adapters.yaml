# python run.py sweep configs/sweeps/small/scan_adapters.yaml --data.path=PATH
#
# PROPS-ADAPTER against the strong baselines, with at most 2.2M trained parameters each. With k = 8, all rules are on.
# docs/results.md describes the learning rate search.
name: small_scan_adapters
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, small_scan_adapters, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: props_scan}
  small: {value: props_scan}
  row:
    values:
      - {method: props_adapter, model.lr: 3.0e-3}
      - {method: adapter_pp, model.lr: 3.0e-3, model.method.bottleneck: 88}
      - {method: lora, model.lr: 3.0e-3}
      - {method: mam, model.lr: 1.5e-3, model.method.scale: 1}
      - {method: props_adapter, model.lr: 3.0e-3, model.method.k: 8}
      - {method: props, model.lr: 6.0e-3, model.method.width: 104}
  data.split: {value: mcd1}
  seed_everything: {values: [0, 1, 2]}
  data.batch_tokens: {value: 256}
  data.max_validation: {value: 100}
  data.max_test: {value: 500}
  model.select_by: {value: loss}
  trainer.gradient_clip_val: {value: 1}
  trainer.max_steps: {value: 250}
  trainer.val_check_interval: {value: 250}
