# python run.py sweep configs/sweeps/small/scan.yaml
#
# PROPS, Table 3, at small scale: add-jump. docs/results.md describes the learning rate search.
name: small_scan
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, small_scan, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: props_scan}
  small: {value: props_scan}
  data.split: {value: add_jump}
  method: {values: [fft, adapter, ca_mtl, prefix, prefix_pp, trsf_p, s_trsf_p, props]}
  model.lr: {value: 2.0e-3}
