# python run.py sweep configs/sweeps/props_support_zero_shot.yaml
#
# PROPS, Table 6: support tasks, then zero-shot XSum. For Topic-CNN-DM, add --data.target=topic_cnndm.
name: props_support_zero_shot
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, props_support_zero_shot, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: props_support_tasks}
  data.instructions: {values: [simple, detailed]}
  method: {values: [fft, prefix_pp, s_trsf_p, props]}
  seed_everything: {values: [0, 1, 2]}
