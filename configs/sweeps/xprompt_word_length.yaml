# python run.py sweep configs/sweeps/xprompt_word_length.yaml --data.path=PATH
#
# X-Prompt, Figure 3: the length of the word, in style transfer. The lengths are not from the paper.
name: xprompt_word_length
program: run.py
command: ["${env}", "${interpreter}", "${program}", trial, xprompt_word_length, "${args_json_file}"]
method: grid
parameters:
  experiment: {value: xprompt_transfer}
  model.word_length: {values: [1, 2, 4, 8]}
  seed_everything: {values: [0, 1, 2]}
