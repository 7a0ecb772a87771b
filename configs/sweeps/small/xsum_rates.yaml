# python run.py sweep configs/sweeps/small/xsum_rates.yaml --data.path=PATH --data.test_path=PATH
#
# Three learning rates for each method, on a tenth of the steps. Only the validation split is evaluated.
name: small_xsum_rates
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, small_xsum_rates, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: props_xsum}
  small: {value: props_xsum}
  method: {values: [prefix_pp, s_trsf_p, props]}
  model.lr: {values: [3.0e-4, 1.0e-3, 3.0e-3]}
  trainer.max_steps: {value: 30}
  trainer.val_check_interval: {value: 30}
  trainer.limit_test_batches: {value: 0}
