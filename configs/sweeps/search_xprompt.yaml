# wandb sweep configs/sweeps/search_xprompt.yaml
#
# The learning rate and word length of X-Prompt. Any X-Prompt experiment can be named here.
name: search_xprompt
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, search_xprompt, "${args_json_file}"]
method: bayes
metric: {name: val/loss, goal: minimize}
run_cap: 40
parameters:
  experiment: {value: xprompt_tweets}
  model.lr: {distribution: log_uniform_values, min: 1.0e-5, max: 1.0e-2}
  model.word_length: {distribution: int_uniform, min: 1, max: 8}
  trainer.limit_test_batches: {value: 0}  # a hyperparameter search must not use the test split
