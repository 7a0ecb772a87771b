# wandb sweep configs/sweeps/search_props.yaml
#
# The learning rate, n and k of PROPS. Any PROPS experiment can be named here: each n divides every shipped width,
# and the largest k is the smallest n.
name: search_props
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, search_props, "${args_json_file}"]
method: bayes
metric: {name: val/loss, goal: minimize}
run_cap: 40
parameters:
  experiment: {value: props_scan}
  model.select_by: {value: loss}
  model.lr: {distribution: log_uniform_values, min: 1.0e-5, max: 5.0e-3}
  model.method.rules: {values: [8, 16, 32]}
  model.method.k: {distribution: int_uniform, min: 1, max: 8}
  trainer.limit_test_batches: {value: 0}  # a hyperparameter search must not use the test split
