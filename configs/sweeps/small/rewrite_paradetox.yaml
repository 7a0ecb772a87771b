# python run.py sweep configs/sweeps/small/rewrite_paradetox.yaml --data.path=paradetox.tsv
#
# A word that is trained to rewrite, against a plain instruction. The prompt and the guidance were selected on
# validation data.
name: small_rewrite_paradetox
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, small_rewrite_paradetox, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: xprompt_transfer}
  small: {value: xprompt_transfer}
  data.source: {value: toxic}
  data.target: {value: neutral}
  data.keywords: {value: null}
  data.max_train: {value: 600}
  data.max_test: {value: 100}
  row:
    values:
      - method: no_prompt
        model.rewrite_beams: 1
        model.templates.rewrite: "The same sentence, rewritten in polite, neutral language, without swearing or insults.\n\nToxic: \"{text}\"\nPolite: \""
      - method: rewrite
        model.rewrite_sentences: 300
        model.rewrite_guidance_scale: 3.5
        model.rewrite_style_weight: 0
        data.batch_tokens: 40
        trainer.max_steps: 50
        trainer.val_check_interval: 50
