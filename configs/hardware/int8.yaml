# Quantizes the frozen weights to 8 bits with bitsandbytes. Trained parameters stay in float32.
model:
  init_args:
    backbone:
      quantization: int8
