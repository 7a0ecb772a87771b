# A PEFT LoRA adapter for each author, on all linear layers. {word} selects the adapter and reads "the author".
model:
  init_args:
    word_length: 0
    lora_rank: 8
    lr: null
    backbone:
      activation_checkpointing: false
