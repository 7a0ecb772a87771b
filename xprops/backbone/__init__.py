"""The frozen Hugging Face model: loading, scoring and decoding."""
