# python run.py sweep configs/sweeps/small/scan_rates.yaml
#
# Three learning rates for each method, on a fifth of the steps. Only the validation split is evaluated.
# A generated prefix includes its conditions, so static prefixes are also run at a similar length, at their best lr.
name: small_scan_rates
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, small_scan_rates, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: props_scan}
  small: {value: props_scan}
  data.split: {value: add_jump}
  row:
    values:
      - {method: fft, model.lr: 2.0e-4}
      - {method: fft, model.lr: 6.0e-4}
      - {method: fft, model.lr: 2.0e-3}
      - {method: adapter, model.lr: 6.0e-4}
      - {method: adapter, model.lr: 2.0e-3}
      - {method: adapter, model.lr: 6.0e-3}
      - {method: ca_mtl, model.lr: 6.0e-4}
      - {method: ca_mtl, model.lr: 2.0e-3}
      - {method: ca_mtl, model.lr: 6.0e-3}
      - {method: prefix, model.lr: 6.0e-4}
      - {method: prefix, model.lr: 2.0e-3}
      - {method: prefix, model.lr: 6.0e-3}
      - {method: prefix_pp, model.lr: 6.0e-4}
      - {method: prefix_pp, model.lr: 2.0e-3}
      - {method: prefix_pp, model.lr: 6.0e-3}
      - {method: trsf_p, model.lr: 6.0e-4}
      - {method: trsf_p, model.lr: 2.0e-3}
      - {method: trsf_p, model.lr: 6.0e-3}
      - {method: s_trsf_p, model.lr: 6.0e-4}
      - {method: s_trsf_p, model.lr: 2.0e-3}
      - {method: s_trsf_p, model.lr: 6.0e-3}
      - {method: props, model.lr: 6.0e-4}
      - {method: props, model.lr: 2.0e-3}
      - {method: props, model.lr: 6.0e-3}
      - {method: prefix, model.lr: 6.0e-3, model.method.prompt_length: 20}
      - {method: prefix_pp, model.lr: 2.0e-3, model.method.prompt_length: 20}
  trainer.max_steps: {value: 200}
  trainer.val_check_interval: {value: 200}
  trainer.limit_test_batches: {value: 0}
