# python run.py sweep configs/sweeps/small/xsum.yaml --data.path=PATH --data.test_path=PATH
#
# PROPS, Table 5, at small scale. Each method uses its best learning rate from xsum_rates.yaml.
name: small_xsum
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, small_xsum, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: props_xsum}
  small: {value: props_xsum}
  method: {values: [prefix_pp, props]}
  model.lr: {value: 1.0e-3}
