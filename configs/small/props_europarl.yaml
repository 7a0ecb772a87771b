# python run.py fit --config configs/props_europarl.yaml --config configs/small/props_europarl.yaml --data.path=PATH
#
# English to German and French. T5 has no language codes, so only the instruction selects the target language.
model:
  init_args:
    backbone:
      name: google-t5/t5-small
    method:
      init_args:
        layers: null
        prompt_length: 10
        rules: 8
        width: 256
        depth: 2
    lr: 2e-3
    metrics: [bleu, chrf, language]
data:
  init_args:
    directions: [en-de, en-fr]
    batch_tokens: 1024
    max_train: 500
    max_validation: 50
    max_test: 100
trainer:
  max_steps: 240
  val_check_interval: 80
