# python run.py sweep configs/sweeps/small/tweets_kv_prefix.yaml --data.path=PATH
#
# Words with KV prefixes against LoRA and 32 examples. docs/results.md describes the learning rate search.
name: small_tweets_kv_prefix
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, small_tweets_kv_prefix, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: xprompt_tweets}
  small: {value: xprompt_tweets}
  row:
    values:
      - {method: no_prompt}
      - {method: k_shot, model.shots: 32}
      - {method: retrieval, model.shots: 32}
      - {method: author_lora, model.lr: 0.004, seed_everything: 0}
      - {method: author_lora, model.lr: 0.004, seed_everything: 1}
      - {method: author_lora, model.lr: 0.004, seed_everything: 2}
      - {method: kv_prefix, model.lr: 0.08, seed_everything: 0}
      - {method: kv_prefix, model.lr: 0.08, seed_everything: 1}
      - {method: kv_prefix, model.lr: 0.08, seed_everything: 2}
  model.attribution_candidates: {value: 1}
  data.top_authors: {value: 2}
  data.max_train: {value: 150}
  data.max_validation: {value: 2} # only the last step is validated, so validation selects nothing
  data.max_test: {value: 50}
  data.batch_tokens: {value: 256}
  trainer.max_steps: {value: 40}
  trainer.val_check_interval: {value: 40}
  trainer.callbacks: {value: []}
