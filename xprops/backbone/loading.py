"""Loads the `Backbone` that a `BackboneConfig` describes."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from huggingface_hub.utils import httpx
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from xprops.backbone import attention, quantization
from xprops.backbone.architecture import Feature, get_auto_class, inspect_architecture
from xprops.backbone.base import Backbone
from xprops.backbone.causal import CausalBackbone
from xprops.backbone.checkpointing import enable_activation_checkpointing
from xprops.backbone.config import BackboneConfig
from xprops.backbone.families import get_family
from xprops.backbone.seq2seq import Seq2SeqBackbone
from xprops.downloads import NotCachedError, is_transient_error, iterate_causes
from xprops.errors import XPropsError
from xprops.pretrained import download_model, load_pretrained_model

RELOCATION_HINT = (
    "Pass the model's directory or hub name with --backbone (backbone= in Python) when loading an export, "
    "or set model.backbone.name in a config."
)


def load_backbone(
    backbone_config: BackboneConfig,
    device: torch.device,
    *,
    is_trainable: bool = False,
    use_packing: bool = True,
    required_features: Collection[Feature] = (),
) -> Backbone:
    """Load a pretrained model and its tokenizer.

    Args:
        backbone_config: The model to load.
        device: Determines the "auto" dtype. Only a quantized model is moved to it; other models stay on the CPU.
        is_trainable: A method will train the weights, so they are loaded in float32.
        use_packing: See `CausalBackbone`. Ignored for an encoder-decoder.
        required_features: A model that lacks one of these is rejected before its weights are downloaded.

    Returns:
        The backbone, with frozen parameters.
    """
    hf_config = _load_config(backbone_config)
    dtype = resolve_dtype(backbone_config, hf_config.model_type, device)
    with _translate_loading_errors(backbone_config):
        architecture = inspect_architecture(hf_config, trust_remote_code=backbone_config.trust_remote_code)
    architecture.require("scoring", backbone_config.name)
    for feature in required_features:
        architecture.require(feature, backbone_config.name)
    if backbone_config.quantization and is_trainable:
        raise XPropsError(
            "Quantized weights cannot be trained, but model.backbone.quantization="
            f"{backbone_config.quantization}. Set it to null, or use a method with a frozen backbone."
        )
    quantization_kwargs = (
        quantization.get_quantization_kwargs(backbone_config.quantization, dtype, device)
        if backbone_config.quantization
        else {}
    )
    with _translate_loading_errors(backbone_config):
        tokenizer = AutoTokenizer.from_pretrained(backbone_config.name, **get_hub_kwargs(backbone_config))
        model = load_pretrained_model(
            get_auto_class(hf_config),
            backbone_config.name,
            dtype=torch.float32 if is_trainable else dtype,
            attn_implementation=attention.ATTENTION_IMPLEMENTATION if architecture.supports("attention") else None,
            **quantization_kwargs,
            **get_hub_kwargs(backbone_config),
        )
    quantization.disable_cpu_weight_repacking(model)
    model.generation_config = GenerationConfig(
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.eos_token_id,
        decoder_start_token_id=getattr(hf_config, "decoder_start_token_id", None),
    )
    if backbone_config.activation_checkpointing:
        enable_activation_checkpointing(model)
    if hf_config.is_encoder_decoder:
        return Seq2SeqBackbone(model, tokenizer, backbone_config, architecture, dtype, is_trainable=is_trainable)
    return CausalBackbone(
        model, tokenizer, backbone_config, architecture, dtype, is_trainable=is_trainable, use_packing=use_packing
    )


def load_causal_backbone(
    backbone_config: BackboneConfig, device: torch.device, *, required_features: Collection[Feature] = ()
) -> CausalBackbone:
    """Load a decoder-only model as `load_backbone` does, and reject an encoder-decoder."""
    if _load_config(backbone_config).is_encoder_decoder:
        raise XPropsError(
            f"{backbone_config.name} is an encoder-decoder, but a causal model is required, such as GPT-2 or Llama."
        )
    backbone = load_backbone(backbone_config, device, required_features=required_features)
    assert isinstance(backbone, CausalBackbone)
    return backbone


def resolve_dtype(backbone_config: BackboneConfig, model_type: str, device: torch.device) -> torch.dtype:
    """Resolve the config's dtype. "auto" is the 16-bit dtype that `device` accelerates, if it is safe, or float32."""
    family = get_family(model_type)
    if backbone_config.dtype == "auto":
        if supports_bfloat16(device):
            return torch.float32 if "bfloat16" in family.unsafe_dtypes else torch.bfloat16
        if device.type == "cuda" and family.is_float16_safe:
            return torch.float16
        return torch.float32
    if backbone_config.dtype in family.unsafe_dtypes:
        raise XPropsError(
            f"{model_type} models produce incorrect results in {backbone_config.dtype}. Set model.backbone.dtype=auto."
        )
    return getattr(torch, backbone_config.dtype)


def supports_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware has bfloat16 units. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(capabilities.get(cpu_feature) for cpu_feature in ("avx512_bf16", "amx_bf16"))


def download_backbone(backbone_config: BackboneConfig) -> None:
    """Download the backbone's config, tokenizer and weights, without loading them."""
    with _translate_loading_errors(backbone_config):
        download_model(backbone_config.name, **get_hub_kwargs(backbone_config))


def _load_config(backbone_config: BackboneConfig) -> Any:
    with _translate_loading_errors(backbone_config):
        download_model(backbone_config.name, include_weights=False, **get_hub_kwargs(backbone_config))
        return AutoConfig.from_pretrained(backbone_config.name, **get_hub_kwargs(backbone_config))


def get_hub_kwargs(backbone_config: BackboneConfig) -> dict[str, Any]:
    """Return the keywords that every `from_pretrained` call for this backbone requires."""
    return {"revision": backbone_config.revision, "trust_remote_code": backbone_config.trust_remote_code}


@contextmanager
def _translate_loading_errors(backbone_config: BackboneConfig) -> Iterator[None]:
    try:
        yield
    except NotCachedError as error:
        raise NotCachedError(error.resource, RELOCATION_HINT) from error
    except UnpicklingError as error:  # torch's message recommends weights_only=False, which would run the code.
        raise XPropsError(
            f"Cannot load the backbone {backbone_config.name}: its checkpoint contains objects other than tensors,"
            " which could run code. Use a copy in the safetensors format."
        ) from error
    except (OSError, ValueError, SafetensorError, httpx.HTTPError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise XPropsError(
            f"Cannot load the backbone {backbone_config.name}: {reason}."
            f" {_get_loading_error_hint(backbone_config, error)}"
        ) from error


def _get_loading_error_hint(backbone_config: BackboneConfig, error: Exception) -> str:
    if Path(backbone_config.name).is_dir():
        return "The directory must contain a complete Hugging Face language model."
    if any(isinstance(cause, GatedRepoError) for cause in iterate_causes(error)):
        return "The repository is gated: request access on its hub page, then run `hf auth login`."
    if is_transient_error(error):
        return f"Check the network. {RELOCATION_HINT}"
    if isinstance(error, RepositoryNotFoundError):
        return f"{RELOCATION_HINT} A private repository requires HF_TOKEN."
    return RELOCATION_HINT
