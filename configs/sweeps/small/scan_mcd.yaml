# python run.py sweep configs/sweeps/small/scan_mcd.yaml --data.path=PATH
#
# PROPS, Table 3, at small scale: MCD1, which needs SCAN's published files. The learning rate is from scan.yaml.
name: small_scan_mcd
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, small_scan_mcd, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: props_scan}
  small: {value: props_scan}
  data.split: {value: mcd1}
  method: {values: [prefix, s_trsf_p, props]}
  model.lr: {value: 2.0e-3}
