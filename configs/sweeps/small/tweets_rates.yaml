# python run.py sweep configs/sweeps/small/tweets_rates.yaml --data.path=PATH
#
# Three learning rates for each method, on half of the steps. Only the validation split is evaluated.
name: small_tweets_rates
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, small_tweets_rates, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: xprompt_tweets}
  small: {value: xprompt_tweets}
  method: {values: [prompt_tuning, no_cal, xprompt]}
  model.lr: {values: [0.008, 0.025, 0.08]}
  trainer.max_steps: {value: 80}
  trainer.limit_test_batches: {value: 0}
