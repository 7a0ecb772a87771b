"""The OpenAI-compatible server: an HTTP process without torch, and one worker process with the models."""
