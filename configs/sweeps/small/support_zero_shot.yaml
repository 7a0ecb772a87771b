# python run.py sweep configs/sweeps/small/support_zero_shot.yaml --data.path=PATH --data.paraphrases=PATH
#
# PROPS, Table 6, at small scale, with the simple instructions. The learning rate is from xsum.yaml:
# S-TRSF-P is best at 3e-3 in xsum_rates.yaml, but diverges at that learning rate here.
name: small_support_zero_shot
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, small_support_zero_shot, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: props_support_tasks}
  small: {value: props_support_tasks}
  method: {values: [prefix_pp, s_trsf_p, props]}
  model.lr: {value: 1.0e-3}
  data.test_share: {value: 0.2}
  data.max_test: {value: 200}
