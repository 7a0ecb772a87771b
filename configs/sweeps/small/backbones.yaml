# python run.py sweep configs/sweeps/small/backbones.yaml --data.path=PATH --data.keyword_file=FILE
#
# X-Prompt, Tables 7 and 9, at small scale: the runs whose generations `judge` compares.
# docs/results.md describes the learning rate search.
name: small_backbones
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, small_backbones, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: xprompt_tweets}
  small: {value: xprompt_tweets}
  row:
    values:
      - {model.backbone.name: HuggingFaceTB/SmolLM2-135M, method: no_prompt}
      - {model.backbone.name: HuggingFaceTB/SmolLM2-135M, method: prompt_tuning, model.lr: 0.025}
      - {model.backbone.name: HuggingFaceTB/SmolLM2-135M, method: xprompt, model.lr: 0.08}
      - {model.backbone.name: HuggingFaceTB/SmolLM2-1.7B, method: no_prompt}
      - {model.backbone.name: HuggingFaceTB/SmolLM2-1.7B, method: prompt_tuning, model.lr: 0.04}
      - {model.backbone.name: HuggingFaceTB/SmolLM2-1.7B, method: xprompt, model.lr: 0.04}
  model.attribution_candidates: {value: 1}
  model.decoding.max_tokens: {value: 48}
  data.batch_tokens: {value: 256}
  data.max_validation: {value: 5}
  data.max_test: {value: 25}
  trainer.max_steps: {value: 80}
