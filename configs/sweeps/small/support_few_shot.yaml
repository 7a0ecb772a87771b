# python run.py sweep configs/sweeps/small/support_few_shot.yaml --data.path=PATH --data.paraphrases=PATH
#
# PROPS, Figure 5, at small scale. Each run continues one of support_zero_shot.yaml, so run that first.
name: small_support_few_shot
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, small_support_few_shot, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: props_support_tasks}
  small: {value: props_support_tasks}
  model.start_from: {value: configs/sweeps/small/support_zero_shot.yaml}
  method: {values: [prefix_pp, s_trsf_p, props]}
  model.lr: {value: 1.0e-3}
  data.shots: {value: 50}
  data.test_share: {value: 0.2}
  data.max_test: {value: 200}
  trainer.max_steps: {value: 30}
  trainer.val_check_interval: {value: 10}
