# python run.py sweep configs/sweeps/small/transfer.yaml --data.path=PATH --data.source=STYLE --data.target=STYLE
#
# X-Prompt, Table 12, at small scale. Both trained methods use the default learning rate.
name: small_transfer
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, small_transfer, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: xprompt_transfer}
  small: {value: xprompt_transfer}
  method: {values: [no_prompt, prompt_tuning, xprompt]}
  data.batch_tokens: {value: 128}
  data.max_validation: {value: 20}
