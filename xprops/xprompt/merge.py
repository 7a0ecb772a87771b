"""Merging of imaginary words into a standard Hugging Face model directory (`bake`), which loads without xprops.

Each word is a pair of added tokens with one embedding, `<name>` and ` <name>`, so that it includes the space before it
without a normalizer. Only a multi-token word requires a normalizer, to expand `<name>` to `<name#0><name#1>...`.
For servers that ignore normalizers, a chat model's template also expands it.
"""

import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tokenizers import AddedToken, normalizers, pre_tokenizers
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from xprops.backbone.causal import CausalBackbone
from xprops.backbone.loading import get_hub_kwargs
from xprops.backbone.word_embeddings import accept_word_ids, wrap_input_ids
from xprops.errors import XPropsError, format_list
from xprops.pretrained import load_pretrained_model
from xprops.storage import require_empty_directory
from xprops.xprompt.merged_template import build_merged_template
from xprops.xprompt.prompts import PromptTokenizer, WordReference, parse_prompt
from xprops.xprompt.words import WordEmbeddings

log = logging.getLogger(__name__)

PROBE_PROMPT = "The style of <{name}> is clear, as in\n<{name}>:\n"
STAGING_DIRECTORY = ".xprops-bake"


@torch.no_grad()
def save_merged_model(
    backbone: CausalBackbone, prompt_tokenizer: PromptTokenizer, words: WordEmbeddings, output_directory: Path
) -> None:
    """Save the backbone and its tokenizer with the words added, after reloading them and comparing ids and logits.

    Args:
        backbone: Its original weights are loaded again, in its dtype.
        prompt_tokenizer: Computes the expected token ids.
        words: The words to add.
        output_directory: Must be empty or absent. After an error it is unchanged.
    """
    if not words.row_ranges:
        raise XPropsError("This model has no words to bake: it was trained with model.word_length=0.")
    for word_name in words.row_ranges:
        if f"<{word_name}>" in (prompt_tokenizer.system_prompt or ""):
            raise XPropsError(
                f"The system prompt contains <{word_name}> as text, which a baked tokenizer would encode as the word."
                f" Pass --rename {word_name}=NEW_NAME."
            )
    backbone_config = backbone.backbone_config
    with _stage_directory(output_directory) as staging_directory:
        tokenizer = AutoTokenizer.from_pretrained(backbone_config.name, **get_hub_kwargs(backbone_config))
        original_vocab_size = len(tokenizer)
        expansions = _get_expansions(words.row_ranges)
        tokenizer, row_by_token_id = _add_tokens(tokenizer, words.row_ranges, chat=prompt_tokenizer.chat)
        if prompt_tokenizer.template:
            tokenizer.chat_template = build_merged_template(
                prompt_tokenizer.template, prompt_tokenizer.system_prompt, expansions
            )
        _save_pretrained(tokenizer, staging_directory, output_directory)
        _save_pretrained(backbone.model.config, staging_directory, output_directory)  # AutoTokenizer reads the config
        reloaded_tokenizer = AutoTokenizer.from_pretrained(
            staging_directory, trust_remote_code=backbone_config.trust_remote_code
        )
        merged_ids, expected_ids = _verify_token_ids(reloaded_tokenizer, row_by_token_id, prompt_tokenizer, words)

        model = load_pretrained_model(
            AutoModelForCausalLM, backbone_config.name, dtype=backbone.dtype, **get_hub_kwargs(backbone_config)
        )
        word_table = words.table.detach().cpu()
        with accept_word_ids(model, model.get_input_embeddings(), word_table):
            expected_logits = model(inputs_embeds=wrap_input_ids(expected_ids)).logits[..., :original_vocab_size]
        _add_embeddings(model, word_table, row_by_token_id)
        if prompt_tokenizer.end_token_ids:
            _add_stop_tokens(
                model.generation_config, [prompt_tokenizer.tokenizer.eos_token_id, *prompt_tokenizer.end_token_ids]
            )
        _save_pretrained(model, staging_directory, output_directory)

        del model  # so that only one copy is in memory
        model = AutoModelForCausalLM.from_pretrained(
            staging_directory, trust_remote_code=backbone_config.trust_remote_code
        )
        _verify_logits(model(merged_ids).logits[..., :original_vocab_size], expected_logits)
    if not prompt_tokenizer.chat and reloaded_tokenizer("a")["input_ids"][0] != backbone.bos_token_id:
        bos_token = reloaded_tokenizer.convert_ids_to_tokens(backbone.bos_token_id)
        log.info("This tokenizer adds no BOS token. Start each prompt with %s, as training did.", bos_token)
    if expansions and not prompt_tokenizer.chat:
        expansion_list = format_list(f"{word} as {tokens}" for word, tokens in expansions.items())
        log.info("llama.cpp ignores the tokenizer's normalizer. In its prompts, write %s.", expansion_list)


def _get_token_strings(word_name: str, word_length: int) -> list[str]:
    return [f"<{word_name}>"] if word_length == 1 else [f"<{word_name}#{index}>" for index in range(word_length)]


def _get_expansions(row_ranges: Mapping[str, range]) -> dict[str, str]:
    """Return the joined token strings of each multi-token word, by `<name>`."""
    return {
        f"<{name}>": "".join(_get_token_strings(name, len(row_range)))
        for name, row_range in row_ranges.items()
        if len(row_range) > 1
    }


def _add_tokens(tokenizer: Any, row_ranges: Mapping[str, range], *, chat: bool) -> tuple[Any, dict[int, int]]:
    """Return the tokenizer with the words' tokens, and each new token id's row in the word table."""
    vocab = tokenizer.get_vocab()
    row_by_token: dict[str, int] = {}
    for word_name, row_range in row_ranges.items():
        token_strings = _get_token_strings(word_name, len(row_range))
        if token_strings[0] in vocab:
            raise XPropsError(f"The backbone already has a token {token_strings[0]}. Rename the word before baking.")
        word_row_by_token = dict(zip(token_strings, row_range, strict=True)) | {f" {token_strings[0]}": row_range[0]}
        tokenizer.add_tokens([AddedToken(token, normalized=len(row_range) > 1) for token in word_row_by_token])
        row_by_token |= word_row_by_token
    row_by_token_id = {tokenizer.convert_tokens_to_ids(token): row for token, row in row_by_token.items()}

    backend_tokenizer = getattr(tokenizer, "backend_tokenizer", None)
    if backend_tokenizer is None:
        return tokenizer, row_by_token_id
    # A legacy SentencePiece tokenizer inserts a space after every added token, which training did not.
    pre_tokenizer = backend_tokenizer.pre_tokenizer
    inserts_space = (
        isinstance(pre_tokenizer, pre_tokenizers.Metaspace) and pre_tokenizer.prepend_scheme == "always" and not chat
    )
    if inserts_space:
        pre_tokenizer.prepend_scheme = "first"
    expansion_normalizers = [normalizers.Replace(word, tokens) for word, tokens in _get_expansions(row_ranges).items()]
    if expansion_normalizers:
        backend_tokenizer.normalizer = normalizers.Sequence(
            [*expansion_normalizers, *filter(None, [backend_tokenizer.normalizer])]
        )
    if inserts_space or expansion_normalizers:
        # A model-specific tokenizer class would reset the normalizer and the pre-tokenizer on load.
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=backend_tokenizer,
            chat_template=tokenizer.chat_template,
            model_max_length=tokenizer.model_max_length,
            **tokenizer.special_tokens_map,
        )
    return tokenizer, row_by_token_id


def _add_embeddings(model: Any, word_table: Tensor, row_by_token_id: Mapping[int, int]) -> None:
    token_ids = list(row_by_token_id)
    vocab_size = len(model.get_input_embeddings().weight)
    model.resize_token_embeddings(max(vocab_size, max(token_ids) + 1), mean_resizing=False)

    # With tied weights, a word's embedding would also be its output row. The mean row's logit is never the maximum.
    lm_head = model.get_output_embeddings()
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    lm_head.weight = nn.Parameter(lm_head.weight.clone())
    for parameter in lm_head.parameters():
        parameter[token_ids] = parameter[:vocab_size].float().mean(0).to(parameter.dtype)
    model.generation_config.suppress_tokens = [*(model.generation_config.suppress_tokens or []), *token_ids]

    embedding = model.get_input_embeddings()
    word_embeddings = word_table[list(row_by_token_id.values())] / float(getattr(embedding, "embed_scale", 1.0))
    embedding.weight[token_ids] = word_embeddings.to(embedding.weight.dtype)
    if getattr(model.config.get_text_config(), "hidden_size_per_layer_input", 0):
        # In training, a word had the per-layer embeddings of token 0.
        per_layer_weight = model.get_per_layer_input_embeddings().weight
        per_layer_weight[token_ids] = per_layer_weight[0].clone()


def _add_stop_tokens(generation_config: Any, token_ids: list[int]) -> None:
    eos_token_id = generation_config.eos_token_id
    existing_ids = [eos_token_id] if isinstance(eos_token_id, int) else eos_token_id or []
    generation_config.eos_token_id = list(dict.fromkeys([*existing_ids, *token_ids]))


def _verify_token_ids(
    tokenizer: Any, row_by_token_id: Mapping[int, int], prompt_tokenizer: PromptTokenizer, words: WordEmbeddings
) -> tuple[Tensor, Tensor]:
    """Raise `XPropsError` unless `tokenizer` encodes a prompt with each word as `prompt_tokenizer` does.

    Returns:
        The last prompt's merged ids, and its expected ids with `~row` for a word; each (1, length).
    """

    def encode_word(word: WordReference) -> list[int]:
        return [~row for row in words.row_ranges[word.weights[0][0]]]

    for name, row_range in words.row_ranges.items():
        prompt = PROBE_PROMPT.format(name=name)
        (expected_ids,) = prompt_tokenizer.encode_prompts([parse_prompt(prompt)], encode_word)
        text = prompt
        if prompt_tokenizer.chat:
            messages = [{"role": "user", "content": prompt}]
            text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        merged_ids = prompt_tokenizer.start_token_ids + tokenizer(text, add_special_tokens=False)["input_ids"]
        actual_ids = [
            ~row_by_token_id[token_id] if token_id in row_by_token_id else token_id for token_id in merged_ids
        ]
        if actual_ids != expected_ids:
            error_hint = "Train it with model.word_length=1, or use" if len(row_range) > 1 else "Use"
            raise XPropsError(
                f"Cannot bake <{name}> ({len(row_range)} tokens): reloaded as {type(tokenizer).__name__}, the tokenizer"
                f" encodes {prompt!r} differently from training. {error_hint} the export with xprops.load."
            )
    return torch.tensor([merged_ids]), torch.tensor([expected_ids])


def _verify_logits(actual_logits: Tensor, expected_logits: Tensor) -> None:
    # Both passes use the same kernels. Only `embed_scale` and the head's size change the rounding.
    tolerance = 1e-3 if expected_logits.dtype == torch.float32 else 5e-2
    relative_error = float((actual_logits.float() - expected_logits.float()).norm() / expected_logits.float().norm())
    if not relative_error <= tolerance:
        raise XPropsError(
            f"Cannot bake: the reloaded model's logits have a relative error of {relative_error:.2g},"
            f" above {tolerance}. Use the export with xprops.load."
        )


def _save_pretrained(component: Any, staging_directory: Path, output_directory: Path) -> None:
    try:
        component.save_pretrained(staging_directory)
    except Exception as error:  # tokenizers raises a bare Exception for an I/O error, so no subclass suffices
        raise _build_write_error(output_directory, error) from error


@contextmanager
def _stage_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a staging directory whose files are moved to `output_directory` if the block succeeds."""
    # An existing directory may be a mount point or the working directory, so move the files into it.
    output_exists = output_directory.is_dir()
    staging_directory = output_directory / STAGING_DIRECTORY
    if not output_exists:
        staging_directory = output_directory.with_name(f".{output_directory.name}{STAGING_DIRECTORY}")
    shutil.rmtree(staging_directory, ignore_errors=True)  # stale directory of a killed process
    require_empty_directory(output_directory)
    try:
        try:
            staging_directory.mkdir(parents=True)
        except OSError as error:
            raise _build_write_error(output_directory, error) from error
        yield staging_directory
        file_mode = staging_directory.stat().st_mode & 0o666  # as the umask allows; safetensors writes 0600
        for path in list(staging_directory.iterdir()):
            if path.is_file():
                path.chmod(file_mode)
            if output_exists:
                path.rename(output_directory / path.name)
        if not output_exists:
            staging_directory.rename(output_directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _build_write_error(output_directory: Path, error: Exception) -> XPropsError:
    reason = str(error).strip().partition("\n")[0]
    return XPropsError(
        f"Cannot write the baked model to {output_directory}: {reason}."
        " Free disk space or choose a writable directory, then retry."
    )
