# python run.py sweep configs/sweeps/xprompt_tweets.yaml --data.path=PATH
#
# X-Prompt, Table 6: 20 users, in and out of distribution.
# Trials are listed under `row` because no_prompt is deterministic, and so runs with one seed.
name: xprompt_tweets
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, xprompt_tweets, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: xprompt_tweets}
  row:
    values:
      - {method: no_prompt}
      - {method: k_shot, model.shots: 8, seed_everything: 0}
      - {method: k_shot, model.shots: 8, seed_everything: 1}
      - {method: k_shot, model.shots: 8, seed_everything: 2}
      - {method: k_shot, model.shots: 16, seed_everything: 0}
      - {method: k_shot, model.shots: 16, seed_everything: 1}
      - {method: k_shot, model.shots: 16, seed_everything: 2}
      - {method: k_shot, model.shots: 32, seed_everything: 0}
      - {method: k_shot, model.shots: 32, seed_everything: 1}
      - {method: k_shot, model.shots: 32, seed_everything: 2}
      - {method: prompt_tuning, seed_everything: 0}
      - {method: prompt_tuning, seed_everything: 1}
      - {method: prompt_tuning, seed_everything: 2}
      - {method: no_cal, seed_everything: 0}
      - {method: no_cal, seed_everything: 1}
      - {method: no_cal, seed_everything: 2}
      - {method: xprompt, seed_everything: 0}
      - {method: xprompt, seed_everything: 1}
      - {method: xprompt, seed_everything: 2}
