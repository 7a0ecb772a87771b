# python run.py sweep configs/sweeps/small/europarl.yaml --data.path=PATH
#
# PROPS, Figure 4, at small scale: two directions. docs/results.md describes the learning rate search.
# With 50 pairs, validation loss rises before a generator learns the target language, so BLEU selects the checkpoint.
name: small_europarl
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, small_europarl, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: props_europarl}
  small: {value: props_europarl}
  row:
    values:
      - {data.max_train: 50, method: fft, model.lr: 1.0e-3, model.select_by: bleu}
      - {data.max_train: 50, method: prefix_pp, model.lr: 2.0e-3, model.select_by: bleu}
      - {data.max_train: 50, method: s_trsf_p, model.lr: 2.0e-3, model.select_by: bleu}
      - {data.max_train: 50, method: props, model.lr: 2.0e-3, model.select_by: bleu}
      - {data.max_train: 500, method: fft, model.lr: 1.0e-3}
      - {data.max_train: 500, method: prefix_pp, model.lr: 2.0e-3}
      - {data.max_train: 500, method: s_trsf_p, model.lr: 2.0e-3}
      - {data.max_train: 500, method: props, model.lr: 2.0e-3}
  seed_everything: {values: [0, 1, 2]}
  trainer.max_steps: {value: 120}
  trainer.val_check_interval: {value: 30}
