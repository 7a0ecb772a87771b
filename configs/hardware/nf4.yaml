# Quantizes the frozen weights to 4 bits with bitsandbytes. Trained parameters stay in float32.
model:
  init_args:
    backbone:
      quantization: nf4
