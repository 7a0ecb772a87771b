# python run.py sweep configs/sweeps/props_europarl_few_shot.yaml
#
# PROPS, Figure 4: 50 or 500 examples of each direction. The shorter schedule is not from the paper.
name: props_europarl_few_shot
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, props_europarl_few_shot, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: props_europarl}
  data.max_train: {values: [50, 500]}
  method: {values: [fft, ca_mtl, prefix_pp, s_trsf_p, props]}
  seed_everything: {values: [0, 1, 2]}
  trainer.max_steps: {value: 500}
  trainer.val_check_interval: {value: 25}
