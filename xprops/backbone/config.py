"""The backbone's source, dtype and loading options."""

from dataclasses import dataclass
from typing import Literal


@dataclass
class BackboneConfig:
    """The frozen model.

    Args:
        name: A Hugging Face Hub repository id or a local directory.
        revision: A branch, tag or commit of the hub repository.
        dtype: The compute dtype. "auto" is bfloat16 on hardware with bfloat16 units, else float16 with loss
            scaling on a GPU, else float32. Trained parameters are always float32.
        quantization: Store the frozen weights in 4 or 8 bits.
        activation_checkpointing: Recompute each block in the backward pass, to save memory.
        trust_remote_code: Run the Python code in the model's repository.
    """

    name: str
    revision: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantization: Literal["nf4", "int8"] | None = None
    activation_checkpointing: bool = False
    trust_remote_code: bool = False
