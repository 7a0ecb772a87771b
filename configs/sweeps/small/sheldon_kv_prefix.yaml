# python run.py sweep configs/sweeps/small/sheldon_kv_prefix.yaml --data.path=PATH
#
# The comparison of tweets_kv_prefix.yaml on another corpus, with the same learning rates.
name: small_sheldon_kv_prefix
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, small_sheldon_kv_prefix, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: xprompt_sheldon}
  small: {value: xprompt_sheldon}
  row:
    values:
      - {method: k_shot, model.shots: 32}
      - {method: author_lora, model.lr: 0.004}
      - {method: kv_prefix, model.lr: 0.08}
  data.max_train: {value: 200}
  data.max_validation: {value: 4} # only the last step is validated, so validation selects nothing
  data.max_test: {value: 100}
  data.batch_tokens: {value: 128}
  trainer.max_steps: {value: 40}
  trainer.val_check_interval: {value: 40}
  trainer.callbacks: {value: []}
