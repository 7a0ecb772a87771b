# The prompt is a sample of the author's training texts. The paper uses --model.shots=8, 16 and 32.
model:
  init_args:
    word_length: 0
    shots: 8
    templates:
      train: ["{examples}"]
      validation: "{examples}The keyword of the following text is {keyword}:"
      test: "{examples}The keyword of the following text is {keyword}:"
      rewrite: '{examples}"{text}" Above text can be rewritten into the style of the lines before it:'
      instruct: "{examples}Here is a text {instruction}:"
