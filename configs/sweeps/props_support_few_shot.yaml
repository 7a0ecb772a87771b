# python run.py sweep configs/sweeps/props_support_few_shot.yaml
#
# PROPS, Figure 5. Each run continues the zero-shot run of its method and seed, so run that sweep first, with the
# same arguments. The example counts and the schedule are not from the paper.
name: props_support_few_shot
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, props_support_few_shot, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: props_support_tasks}
  model.start_from: {value: configs/sweeps/props_support_zero_shot.yaml}
  data.instructions: {value: simple}
  data.shots: {values: [50, 200, 500]}
  method: {values: [fft, prefix_pp, s_trsf_p, props]}
  seed_everything: {values: [0, 1, 2]}
  trainer.max_steps: {value: 200}
  trainer.val_check_interval: {value: 20}
