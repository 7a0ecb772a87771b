"""X-Prompt: imaginary words that work in prompts never seen in training."""
