# ZeRO-3, which shards the backbone. --trainer.strategy=deepspeed_stage_2 shards only the optimizer state.
trainer:
  strategy: deepspeed_stage_3
