"""Learn prompts, not weights: X-Prompt and PROPS on frozen language models.

>>> model = xprops.load("runs/xprompt_demo")
>>> model.generate("The following text about railways is in the style of <lincoln>:")
"""

from os import PathLike

from xprops.errors import XPropsError
lazy from xprops.loading import load_model  # torch and transformers take seconds to import
lazy from xprops.props.model import AdaptedModel
lazy from xprops.xprompt.model import XPrompt

__all__ = ["XPropsError", "load"]


def load(
    *sources: str | PathLike[str],
    backbone: str | PathLike[str] | None = None,
    device: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    compile: bool = False,
) -> XPrompt | AdaptedModel:
    """Load a model for inference from a run directory, an export or a hub repository.

    Args:
        sources: One source, or several X-Prompt sources whose imaginary words are loaded into one model.
        backbone: The backbone's name or directory, if it has moved. Its fingerprint must match the export's.
        device: A torch device name. By default a GPU, if one is available.
        dtype: "float32", "bfloat16" or "float16". By default the run's dtype and quantization.
        trust_remote_code: Allow custom code from the backbone's repository.
        compile: Compile a causal backbone's decoding step, which delays the first generation.

    Returns:
        An `XPrompt` for an X-Prompt export, or an `AdaptedModel` for a PROPS export, in evaluation mode.
    """
    return load_model(
        sources, backbone=backbone, device=device, dtype=dtype, trust_remote_code=trust_remote_code, compile=compile
    )
