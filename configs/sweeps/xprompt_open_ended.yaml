# python run.py sweep configs/sweeps/xprompt_open_ended.yaml --data.path=PATH
#
# X-Prompt, Tables 7 and 18: the runs whose generations `judge` compares.
# Trials are listed under `row` because the first two are deterministic, and so run with one seed.
name: xprompt_open_ended
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, xprompt_open_ended, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: xprompt_sheldon}
  row:
    values:
      - {method: no_prompt}
      - {method: named_author}
      - {method: prompt_tuning, seed_everything: 0}
      - {method: prompt_tuning, seed_everything: 1}
      - {method: prompt_tuning, seed_everything: 2}
      - {method: no_cal, seed_everything: 0}
      - {method: no_cal, seed_everything: 1}
      - {method: no_cal, seed_everything: 2}
      - {method: xprompt, seed_everything: 0}
      - {method: xprompt, seed_everything: 1}
      - {method: xprompt, seed_everything: 2}
