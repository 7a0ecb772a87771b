# X-Prompt's templates with the author's name in place of a learned word (X-Prompt, Table 18).
model:
  init_args:
    word_length: 0
    templates:
      train:
        - "The style of {author} is clear in the following text:"
        - "The style of {author} can be identified in the following text:"
        - "An example text in the style of {author} is presented below:"
      validation: "We can easily identify the style of {author} in the following text with keyword {keyword}:"
      test: "The following text about {keyword} is in the style of {author}:"
      rewrite: '"{text}" Above text can be rewritten into the style of {author}:'
      instruct: "The style of {author} is clear in the following text {instruction}:"
