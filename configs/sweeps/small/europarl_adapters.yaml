# python run.py sweep configs/sweeps/small/europarl_adapters.yaml --data.path=PATH
#
# PROPS-ADAPTER against the strong baselines, with at most 2.2M trained parameters each. With k = 8, all rules are on.
# docs/results.md describes the learning rate search.
name: small_europarl_adapters
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, small_europarl_adapters, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: props_europarl}
  small: {value: props_europarl}
  row:
    values:
      - {method: props_adapter, model.lr: 6.0e-3}
      - {method: adapter_pp, model.lr: 3.0e-3, model.method.bottleneck: 88}
      - {method: lora, model.lr: 3.0e-3}
      - {method: mam, model.lr: 3.0e-3, model.method.scale: 1}
      - {method: props_adapter, model.lr: 6.0e-3, model.method.k: 8}
      - {method: props, model.lr: 6.0e-3, model.method.width: 104}
  seed_everything: {values: [0, 1, 2]}
  data.batch_tokens: {value: 256}
  data.max_validation: {value: 32}
  data.max_test: {value: 150}
  model.metrics: {value: [bleu]}
  model.label_smoothing: {value: 0}
  model.decoding.beams: {value: 1}
  model.select_by: {value: loss}
  trainer.gradient_clip_val: {value: 1}
  trainer.max_steps: {value: 80}
  trainer.val_check_interval: {value: 80}
