# python run.py sweep configs/sweeps/props_scan.yaml
#
# PROPS, Table 3: splits of SCAN that its grammar generates. CA-MTL is omitted, since there is one task.
name: props_scan
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, props_scan, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: props_scan}
  data.split: {values: [add_jump, add_turn_left, around_right, length]}
  method: {values: [fft, adapter, prefix, prefix_pp, trsf_p, s_trsf_p, props]}
  seed_everything: {values: [0, 1, 2]}
