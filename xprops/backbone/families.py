"""The properties of model families that `architecture.py` cannot infer from a model's structure."""

from dataclasses import dataclass
from typing import Any, Literal

AttentionType = Literal["encoder", "decoder", "cross"]


@dataclass(frozen=True)
class Family:
    """The exceptions of one `model_type`.

    Args:
        is_float16_safe: The pretrained models are known to run in float16, so dtype "auto" may select it.
        unsafe_dtypes: The dtypes in which the pretrained models produce incorrect results.
        starts_from_target_suffix: The decoder starts from the target's last special token, as in mBART.
        is_padding_sensitive: Padding before a prompt changes the output, despite the attention mask.
        rejection_reason: Why the family cannot be a backbone, or None.
    """

    is_float16_safe: bool = False
    unsafe_dtypes: tuple[str, ...] = ()
    starts_from_target_suffix: bool = False
    is_padding_sensitive: bool = False
    rejection_reason: str | None = None


FAMILIES = {
    **dict.fromkeys(("bart", "opt", "llama", "mistral", "qwen2", "qwen3"), Family(is_float16_safe=True)),
    # Their activations overflow.
    **dict.fromkeys(("t5", "mt5", "umt5", "longt5", "gemma3", "gemma3_text"), Family(unsafe_dtypes=("float16",))),
    # GPT-2's logits are near -100, where adjacent bfloat16 values differ by 0.5.
    "gpt2": Family(is_float16_safe=True, unsafe_dtypes=("bfloat16",)),
    "mbart": Family(is_float16_safe=True, starts_from_target_suffix=True),
    **dict.fromkeys(("git", "recurrent_gemma", "rwkv"), Family(is_padding_sensitive=True)),
    **dict.fromkeys(("cpmant", "xlnet"), Family(rejection_reason="its forward pass is not a left-to-right model")),
    **dict.fromkeys(
        ("nllb-moe", "switch_transformers"), Family(rejection_reason="its experts drop tokens depending on the batch")
    ),
    **dict.fromkeys(
        ("openai-gpt", "xlstm"), Family(rejection_reason="it cannot generate with a cache and an attention mask")
    ),
    "fsmt": Family(rejection_reason="its decoder has no causal mask when it receives the encoder's output"),
    "reformer": Family(rejection_reason="it computes no gradients with its dropout disabled"),
    "minimax": Family(rejection_reason="transformers does not reorder its recurrent state in beam search"),
}


def get_family(model_type: str) -> Family:
    """Return the entry of `model_type` in FAMILIES, or the defaults."""
    return FAMILIES.get(model_type, Family())


def get_max_position_embeddings(config: Any) -> int | None:
    """Return the context length of a model of any family, or None if it is unlimited."""
    rope_parameters = getattr(config, "rope_parameters", None) or {}
    if rope_parameters.get("rope_type") == "longrope":
        # Beyond this length, LongRoPE changes the frequencies of the whole batch, which invalidates all cached keys.
        return rope_parameters["original_max_position_embeddings"]
    return getattr(config, "max_position_embeddings", None)
