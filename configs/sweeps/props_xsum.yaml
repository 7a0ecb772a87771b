# python run.py sweep configs/sweeps/props_xsum.yaml
#
# PROPS, Table 5: XSum.
# TRSF-P is omitted: this experiment's generator has one layer, so it would equal S-TRSF-P.
name: props_xsum
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, props_xsum, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: props_xsum}
  method: {values: [fft, adapter, prefix, prefix_pp, s_trsf_p, props]}
  seed_everything: {values: [0, 1, 2]}
