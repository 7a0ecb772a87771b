# Logs the config, metrics, sample tables, rule heatmaps and the export. Without a login, set WANDB_MODE=offline.
trainer:
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: xprops
