"""Construction of a model from one or more exports."""

import os
from collections.abc import Sequence
from os import PathLike
from typing import Any

import xprops.baselines
import xprops.props.rule_adapters  # noqa: F401  (both register method classes that an export can name)
from xprops.backbone.compilation import compile_blocks
from xprops.backbone.config import BackboneConfig
from xprops.backbone.device_selection import resolve_device
from xprops.errors import XPropsError, format_list
from xprops.export import read_export
from xprops.props.model import AdaptedModel
from xprops.xprompt.author_lora import AuthorLora
from xprops.xprompt.model import XPrompt

DTYPES = ("auto", "float32", "bfloat16", "float16")


def load_model(
    sources: Sequence[str | PathLike[str]],
    *,
    backbone: str | PathLike[str] | None,
    device: str | None,
    dtype: Any,
    trust_remote_code: bool,
    compile: bool,
) -> XPrompt | AdaptedModel:
    """Implement `xprops.load`, which documents the arguments."""
    if not sources:
        raise XPropsError("sources is empty. Pass a run directory, an export or a hub repository.")
    if dtype not in (None, *DTYPES):
        raise XPropsError(f"dtype={dtype!r} is not supported. Pass one of the strings {format_list(DTYPES)}.")
    exports = [read_export(source) for source in sources]
    first_export = exports[0]
    if len(exports) > 1 and any(export.model_type != XPrompt.model_type for export in exports):
        raise XPropsError(f"Only X-Prompt exports can be loaded together, got {format_list(sources)}. Pass one source.")
    target_device = resolve_device(device)
    try:
        backbone_config = BackboneConfig(
            os.path.expanduser(backbone) if backbone else first_export.find_backbone(),  # noqa: PTH111 - keeps a hub name a str
            revision=None if backbone else first_export.backbone["revision"],
            dtype=dtype or first_export.backbone["dtype"],
            quantization=None if dtype else first_export.backbone["quantization"],
            trust_remote_code=trust_remote_code,
        )
        model: XPrompt | AdaptedModel
        if first_export.model_type == XPrompt.model_type:
            model_class = AuthorLora if "lora_rank" in first_export.config else XPrompt
            model = model_class.from_exports(exports, backbone_config, target_device)
        else:
            model = AdaptedModel.from_export(first_export, backbone_config, target_device)
    except (LookupError, TypeError, AttributeError) as error:
        raise XPropsError(
            f"The manifest of {format_list(sources)} is corrupt ({error!r}). Copy the export again."
        ) from error
    if len(exports) == 1 and first_export.directory and not (backbone or dtype):
        model.record_source(first_export.directory)
    if compile:
        compile_blocks(model.backbone, include_decoding=True)
    return model.to(target_device).eval()
