# python run.py sweep configs/sweeps/props_scan_mcd.yaml --data.path=PATH
#
# PROPS, Table 3: the MCD splits, which need SCAN's published files.
name: props_scan_mcd
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, props_scan_mcd, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: props_scan}
  data.split: {values: [mcd1, mcd2, mcd3]}
  method: {values: [fft, adapter, prefix, prefix_pp, trsf_p, s_trsf_p, props]}
  seed_everything: {values: [0, 1, 2]}
