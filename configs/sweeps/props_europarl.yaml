# python run.py sweep configs/sweeps/props_europarl.yaml
#
# PROPS, section 4.3: ten directions with all of the data. For the bridge split, add --data.held_out=[fr-de].
name: props_europarl
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, props_europarl, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: props_europarl}
  method: {values: [fft, adapter, ca_mtl, prefix_pp, s_trsf_p, props]}
  seed_everything: {values: [0, 1, 2]}
