# python run.py sweep configs/sweeps/small/rewrite_shakespeare.yaml --data.path=DIRECTORY
#
# A word that is trained to rewrite, against a plain instruction. The prompt and the guidance were selected on
# validation data.
name: small_rewrite_shakespeare
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, small_rewrite_shakespeare, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: xprompt_transfer}
  small: {value: xprompt_transfer}
  data.source: {value: modern}
  data.target: {value: original}
  data.keywords: {value: null}
  data.max_train: {value: 600}
  data.max_test: {value: 100}
  row:
    values:
      - method: no_prompt
        model.rewrite_beams: 1
        model.templates.rewrite: "The same sentence, rewritten in Shakespeare's original English.\n\nModern English: \"{text}\"\nShakespeare: \""
      - method: rewrite
        model.rewrite_sentences: 300
        model.rewrite_guidance_scale: 1
        model.rewrite_style_weight: 0.7
        data.batch_tokens: 40
        trainer.max_steps: 50
        trainer.val_check_interval: 50
