# python run.py sweep configs/sweeps/xprompt_backbones.yaml --data.path=PATH
#
# X-Prompt, Table 9: three sizes of backbone. `judge` compares their generations.
name: xprompt_backbones
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, xprompt_backbones, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: xprompt_sheldon}
  model.backbone.name: {values: [facebook/opt-350m, facebook/opt-1.3b, facebook/opt-6.7b]}
  method: {values: [prompt_tuning, xprompt]}
  seed_everything: {values: [0, 1, 2]}
