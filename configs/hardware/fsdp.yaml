# The backbone's blocks are sharded over the devices. On CPUs: --trainer.accelerator=cpu --trainer.devices=2
trainer:
  strategy: fsdp
