"""The `report` command, which aggregates run directories. This package imports neither torch nor Lightning."""
