"""Sharding, applied from outside the model.

FSDP and DeepSpeed shard the backbone's blocks, which contain most of its parameters. Embeddings and a method's
parameters are unsharded on every rank whenever they are read. Checkpoints are single files under every strategy.
"""

from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy, Strategy

from lightning_modules.strategies.deepspeed import Zero
from lightning_modules.strategies.fsdp import BlockFSDPStrategy
from xprops.errors import XPropsError, format_list

ZERO_STAGES = {"deepspeed": 2, "deepspeed_stage_1": 1, "deepspeed_stage_2": 2, "deepspeed_stage_3": 3}
UNSHARDED_STRATEGIES = ("auto", "ddp", "ddp_find_unused_parameters_false", "ddp_find_unused_parameters_true")


def resolve_strategy(strategy: Strategy | str) -> Strategy | str:
    """Map `trainer.strategy` to a supported strategy.

    The names "fsdp" and "deepspeed*" select this package's classes, because Lightning's cannot run generation and
    would save the frozen weights in checkpoints.
    """
    if isinstance(strategy, str):
        if strategy == "fsdp":
            return BlockFSDPStrategy()
        if strategy in ZERO_STAGES:
            return Zero(stage=ZERO_STAGES[strategy])
        is_supported = strategy in UNSHARDED_STRATEGIES
    else:
        is_sharded = isinstance(strategy, FSDPStrategy | DeepSpeedStrategy | ModelParallelStrategy)
        is_supported = not is_sharded or isinstance(strategy, Zero)
    if not is_supported:
        strategy_name = strategy if isinstance(strategy, str) else type(strategy).__name__
        valid_names = format_list([*UNSHARDED_STRATEGIES[:2], "fsdp", *ZERO_STAGES])
        raise XPropsError(
            f"The strategy {strategy_name} is not supported. Pass --trainer.strategy as one of {valid_names}."
        )
    return strategy


__all__ = ["BlockFSDPStrategy", "Zero", "resolve_strategy"]
