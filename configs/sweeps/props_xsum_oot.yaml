# python run.py sweep configs/sweeps/props_xsum_oot.yaml
#
# PROPS, Table 5: XSum, tested on unseen article types.
# TRSF-P is omitted: this experiment's generator has one layer, so it would equal S-TRSF-P.
name: props_xsum_oot
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, props_xsum_oot, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: props_xsum_oot}
  method: {values: [fft, adapter, prefix, prefix_pp, s_trsf_p, props]}
  seed_everything: {values: [0, 1, 2]}
