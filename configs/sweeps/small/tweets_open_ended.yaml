# python run.py sweep configs/sweeps/small/tweets_open_ended.yaml --data.path=PATH --data.keyword_file=FILE
#
# Words with KV prefixes on an instruction-tuned backbone, for `judge`. docs/results.md describes the keyword file and
# the selection of the decoding options.
name: small_tweets_open_ended
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, small_tweets_open_ended, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: xprompt_tweets}
  small: {value: xprompt_tweets}
  method: {value: kv_prefix}
  model.backbone.name: {value: HuggingFaceTB/SmolLM2-360M-Instruct}
  model.chat: {value: true}
  model.system_prompt: {value: You write tweets.}
  model.kv_prefix_distillation_tokens: {value: 1024}
  model.attribution_candidates: {value: 1}
  model.decoding.max_tokens: {value: 48}
  model.decoding.temperature: {value: 0.7}
  model.decoding.guidance_scale: {value: 3}
  model.decoding.guidance_target: {values: [content, style]}
  data.ood: {value: false}
  data.max_train: {value: 150}
  data.max_validation: {value: 1}
  data.max_test: {value: 10}
  data.batch_tokens: {value: 256}
  trainer.max_steps: {value: 12}
  trainer.val_check_interval: {value: 12}
  trainer.callbacks: {value: []}
