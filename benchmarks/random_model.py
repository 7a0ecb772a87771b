"""Builds a model with random weights and a tokenizer trained on the corpus, so that no checkpoint is downloaded."""

from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedTokenizerFast

from datamodules.style import StyleDataModule
from datamodules.xsum import XSumDataModule
from xprops.backbone.device_selection import resolve_device
from xprops.errors import XPropsError, format_list
from xprops.xprompt.keywords import EXTRACTION_TEMPLATE

SHAPES_DIRECTORY = Path(__file__).parent / "shapes"
SPECIAL_TOKENS = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}  # in the order of their ids


def save_random_model(shape: str, corpus: str, output_directory: str, device: str | None = None) -> None:
    """Save a random model and its tokenizer.

    Args:
        shape: The stem of a file in `shapes/`, or the path of a transformers config.json.
        corpus: The corpus on which the tokenizer is trained.
        output_directory: The argument of `save_pretrained`.
        device: The device on which the weights are initialized.
    """
    path_by_shape = {path.stem: path for path in SHAPES_DIRECTORY.glob("*.json")}
    config_path = path_by_shape.get(shape, Path(shape))
    if not config_path.exists():
        raise XPropsError(
            f"--shape={shape} does not exist. Pass a config.json, or one of {format_list(path_by_shape)}."
        )
    config = AutoConfig.from_pretrained(config_path, bos_token_id=0, pad_token_id=1, eos_token_id=2)
    if config.is_encoder_decoder:
        config.decoder_start_token_id = 2
        texts = [example.source for example in XSumDataModule(corpus, article_types=False).splits["train"]]
    else:
        texts = [record.text for record in StyleDataModule(corpus).splits["train"]]
    _train_tokenizer([*texts, EXTRACTION_TEMPLATE], config.vocab_size).save_pretrained(output_directory)

    torch.manual_seed(0)
    auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    with resolve_device(device):  # initializing billions of weights takes minutes on a CPU
        model = auto_class.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(output_directory)


def _train_tokenizer(texts: list[str], vocab_size: int) -> PreTrainedTokenizerFast:
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        texts, vocab_size, min_frequency=1, show_progress=False, special_tokens=list(SPECIAL_TOKENS.values())
    )
    tokenizer.add_tokens([f"<unused{index}>" for index in range(vocab_size - tokenizer.get_vocab_size())])
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), trim_offsets=False)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer, **SPECIAL_TOKENS)
