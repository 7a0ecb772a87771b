# python run.py sweep configs/sweeps/small/tweets_lora_rates.yaml --data.path=PATH
#
# LoRA's learning rate for tweets_kv_prefix.yaml, on one author. Only the validation split is evaluated.
name: small_tweets_lora_rates
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, small_tweets_lora_rates, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: xprompt_tweets}
  small: {value: xprompt_tweets}
  method: {value: author_lora}
  model.lr: {values: [0.001, 0.002, 0.004]}
  data.authors: {value: [realDonaldTrump]}
  data.max_train: {value: 150}
  data.max_validation: {value: 25}
  data.max_test: {value: 50}
  data.batch_tokens: {value: 128}
  trainer.max_steps: {value: 30}
  trainer.val_check_interval: {value: 30}
  trainer.limit_test_batches: {value: 0}
  trainer.callbacks: {value: []}
