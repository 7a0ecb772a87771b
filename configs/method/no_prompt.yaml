# The frozen model alone. OOD prompts contain the keyword (X-Prompt, Table 15). In style transfer this is "NL".
model:
  init_args:
    word_length: 0
    templates:
      train: [""]
      validation: "The keyword of the following text is {keyword}:"
      test: "The keyword of the following text is {keyword}:"
      rewrite: '"{text}" Above text can be rewritten to be more {author} as follows:'
      instruct: "Here is a text {instruction}:"
