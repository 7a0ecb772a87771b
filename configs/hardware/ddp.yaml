# Data parallelism: each rank has a replica of the model and processes a shard of each batch.
trainer:
  strategy: ddp
