"""Open-ended evaluation (X-Prompt, Table 7): content and style under instructions that are not in the training set."""
