# python run.py sweep configs/sweeps/small/tweets.yaml --data.path=PATH
#
# X-Prompt, Table 6, at small scale. Each trained method uses its best learning rate from tweets_rates.yaml.
name: small_tweets
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, small_tweets, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: xprompt_tweets}
  small: {value: xprompt_tweets}
  row:
    values:
      - {method: no_prompt}
      - {method: named_author}
      - {method: k_shot, model.shots: 8}
      - {method: k_shot, model.shots: 16}
      - {method: k_shot, model.shots: 32}
      - {method: prompt_tuning, model.lr: 0.025, seed_everything: 0}
      - {method: prompt_tuning, model.lr: 0.025, seed_everything: 1}
      - {method: prompt_tuning, model.lr: 0.025, seed_everything: 2}
      - {method: no_cal, model.lr: 0.08, seed_everything: 0}
      - {method: no_cal, model.lr: 0.08, seed_everything: 1}
      - {method: no_cal, model.lr: 0.08, seed_everything: 2}
      - {method: xprompt, model.lr: 0.08, seed_everything: 0}
      - {method: xprompt, model.lr: 0.08, seed_everything: 1}
      - {method: xprompt, model.lr: 0.08, seed_everything: 2}
  model.attribution_candidates: {value: 1}
