import pytest
import torch
import transformers as hf

import xprops
from tests.xprompt.conftest import CHAT_TEMPLATES
from xprops.backbone.config import BackboneConfig
from xprops.backbone.decoding import DecodingConfig
from xprops.errors import XPropsError
from xprops.props.generator import Props
from xprops.props.model import AdaptedModel
from xprops.props.tasks import infer_task_defaults
from xprops.records import Example

EXAMPLE = Example("the sea <br> <|endoftext|>", "a ship\nand a sail", {"instruction": "copy"})


def build_model(backbone_name, max_source_tokens=32, **kwargs):
    return AdaptedModel(
        BackboneConfig(str(backbone_name), dtype="float32"),
        torch.device("cpu"),
        Props(width=16),
        infer_task_defaults([EXAMPLE]),
        DecodingConfig(6),
        max_source_tokens,
        16,
        **kwargs,
    ).eval()


@pytest.fixture(scope="module")
def instruct_directory(tiny_model_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("instruct")
    tokenizer = hf.AutoTokenizer.from_pretrained(tiny_model_path("gpt2"))
    tokenizer.chat_template = (
        CHAT_TEMPLATES["chatml"].replace("<|im_end|>", "<|endoftext|>").replace("<|im_start|>", "")
    )
    tokenizer.save_pretrained(directory)
    hf.AutoModelForCausalLM.from_pretrained(tiny_model_path("gpt2")).save_pretrained(directory)
    return directory


def test_example_uses_chat_template_and_source_is_tokenized_literally(instruct_directory):
    model = build_model(instruct_directory, chat="auto", system_prompt="be brief")
    tokenizer = model.backbone.tokenizer.hf_tokenizer
    ((prompt_ids, target_ids, _),) = model.tokenize_examples([EXAMPLE])
    messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": model.method.source_of(EXAMPLE)}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(prompt_ids) == expected
    assert prompt_ids.count(tokenizer.eos_token_id) == 2
    assert tokenizer.decode(target_ids) == f"{EXAMPLE.target}<|endoftext|>"


def test_truncation_preserves_chat_template_suffix(instruct_directory):
    model = build_model(instruct_directory, max_source_tokens=12, chat=True)
    ((prompt_ids, _, _),) = model.tokenize_examples([Example(" sea" * 100, "ship")])
    expected = f"user\n{' sea' * 12}<|endoftext|>\nassistant\n"
    assert model.backbone.tokenizer.hf_tokenizer.decode(prompt_ids) == expected


@pytest.mark.parametrize(("chat", "expected_format_version"), [(False, 1), ("auto", 2)])
def test_export_round_trip_preserves_tokenization(instruct_directory, tmp_path, chat, expected_format_version):
    model = build_model(instruct_directory, chat=chat)
    model.save(tmp_path)
    loaded_model = xprops.load(tmp_path)
    assert loaded_model.build_manifest()["format"] == expected_format_version
    assert loaded_model.tokenize_examples([EXAMPLE]) == model.tokenize_examples([EXAMPLE])
    assert loaded_model.generate("the sea") == model.generate("the sea")


def test_chat_model_rejects_export_without_chat_template(instruct_directory):
    with pytest.raises(XPropsError, match=r"--model\.chat=false"):
        build_model(instruct_directory, chat="auto").load_export(build_model(instruct_directory).build_export())


@pytest.mark.parametrize("family", ["bart", "gpt2"])
@pytest.mark.parametrize("kwargs", [{"chat": True}, {"chat": "auto", "system_prompt": "be brief"}])
def test_chat_options_are_rejected_without_chat_template(tiny_model_path, family, kwargs):
    with pytest.raises(XPropsError, match="chat template"):
        build_model(tiny_model_path(family), **kwargs)
