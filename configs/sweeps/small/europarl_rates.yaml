# python run.py sweep configs/sweeps/small/europarl_rates.yaml --data.path=PATH
#
# Three learning rates for each method, on half of the steps. Only the validation split is evaluated.
name: small_europarl_rates
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, small_europarl_rates, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: props_europarl}
  small: {value: props_europarl}
  row:
    values:
      - {method: fft, model.lr: 1.0e-4}
      - {method: fft, model.lr: 3.0e-4}
      - {method: fft, model.lr: 1.0e-3}
      - {method: prefix_pp, model.lr: 6.0e-4}
      - {method: prefix_pp, model.lr: 2.0e-3}
      - {method: prefix_pp, model.lr: 6.0e-3}
      - {method: s_trsf_p, model.lr: 6.0e-4}
      - {method: s_trsf_p, model.lr: 2.0e-3}
      - {method: s_trsf_p, model.lr: 6.0e-3}
      - {method: props, model.lr: 6.0e-4}
      - {method: props, model.lr: 2.0e-3}
      - {method: props, model.lr: 6.0e-3}
  trainer.max_steps: {value: 60}
  trainer.val_check_interval: {value: 30}
  trainer.limit_test_batches: {value: 0}
