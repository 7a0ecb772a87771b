# k-shot, with the training texts that are most similar to the keyword or the instruction of each prompt.
model:
  init_args:
    word_length: 0
    shots: 8
    retrieval: true
    templates:
      train: ["{examples}"]
      validation: "{examples}The keyword of the following text is {keyword}:"
      test: "{examples}The keyword of the following text is {keyword}:"
      rewrite: '{examples}"{text}" Above text can be rewritten into the style of the lines before it:'
      instruct: "{examples}Here is a text {instruction}:"
