# python run.py sweep configs/sweeps/xprompt_transfer.yaml --data.path=PATH
#
# X-Prompt, Table 12: GYAFC. For PoliteRewrite, add --data.source=impolite --data.target=polite.
# Trials are listed under `row` because no_prompt is deterministic, and so runs with one seed.
name: xprompt_transfer
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, xprompt_transfer, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: xprompt_transfer}
  row:
    values:
      - {method: no_prompt}
      - {method: prompt_tuning, seed_everything: 0}
      - {method: prompt_tuning, seed_everything: 1}
      - {method: prompt_tuning, seed_everything: 2}
      - {method: xprompt, seed_everything: 0}
      - {method: xprompt, seed_everything: 1}
      - {method: xprompt, seed_everything: 2}
