"""Decides whether a run compiles its backbone."""

import logging
from typing import Literal

from lightning import Trainer

from xprops.backbone.base import Backbone
from xprops.backbone.compilation import compile_blocks
from xprops.errors import XPropsError
from xprops.protocols import ShardingStrategy

log = logging.getLogger(__name__)

# Backbone parameters times a rank's training tokens. On two cores this is an hour, which repays the compilation.
MIN_AUTO_PARAMETER_TOKENS = 1e14


def configure_compilation(
    mode: bool | Literal["auto"], trainer: Trainer, backbone: Backbone, batch_tokens: int
) -> None:
    """Apply `model.compile`. The decision depends only on the config, so all ranks and a resumed run agree."""
    strategy = trainer.strategy
    if mode == "auto":
        if _is_compilation_profitable(trainer, backbone, batch_tokens):
            log.info("Compiling the backbone, which delays the first steps. --model.compile=false disables this.")
            compile_blocks(backbone, include_decoding=False)
    elif mode:
        if isinstance(strategy, ShardingStrategy) and strategy.shards_weights and strategy.optimizer_layout:
            raise XPropsError(
                "model.compile=true cannot trace the hooks of DeepSpeed's stage 3. Use FSDP, or set it to false."
            )
        compile_blocks(backbone, include_decoding=True)


def _is_compilation_profitable(trainer: Trainer, backbone: Backbone, batch_tokens: int) -> bool:
    """Return whether the run is long enough, in a setting where compilation was measured to be faster."""
    is_faster = (
        trainer.state.fn == "fit"
        and trainer.strategy.root_device.type == "cpu"
        and not backbone.model.config.is_encoder_decoder
        and not isinstance(trainer.strategy, ShardingStrategy)
        and not backbone.backbone_config.quantization
    )
    token_count = trainer.max_steps * batch_tokens / trainer.world_size
    return is_faster and backbone.model.num_parameters() * token_count >= MIN_AUTO_PARAMETER_TOKENS
