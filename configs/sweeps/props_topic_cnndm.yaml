# python run.py sweep configs/sweeps/props_topic_cnndm.yaml
#
# PROPS, Table 5: Topic-CNN-DM.
name: props_topic_cnndm
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, props_topic_cnndm, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: props_topic_cnndm}
  method: {values: [fft, adapter, prefix, prefix_pp, trsf_p, s_trsf_p, props]}
  seed_everything: {values: [0, 1, 2]}
