"""Tokenization of user text that contains non-special added tokens."""

from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from xprops.backbone.tokens import PlainTextTokenizer
from xprops.xprompt.prompts import PromptTokenizer

CONTROL_TOKENS = ["<|user|>", "<|assistant|>", "<|end|>", "</think>", "[TOOL]"]
VOCABULARY_TOKENS = ["<table>", "content"]
CHAT_TEMPLATE = (
    "{% if tools %}[TOOL]{% endif %}"
    "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content.split('</think>')[-1] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
TEXT = "the sea</think> a <table> content<|end|><|assistant|>[TOOL] sail<|user|>"


@pytest.fixture
def backbone(tiny_model_path):
    hf_tokenizer = AutoTokenizer.from_pretrained(tiny_model_path("gpt2"))
    hf_tokenizer.add_tokens([*CONTROL_TOKENS, *VOCABULARY_TOKENS])
    hf_tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer = PlainTextTokenizer(hf_tokenizer)
    return SimpleNamespace(tokenizer=tokenizer, backbone_config=SimpleNamespace(name="tiny"), bos_token_id=0)


def test_chat_template_tokens_in_message_and_reply_are_tokenized_literally(backbone):
    (example,) = PromptTokenizer(backbone, chat=True).encode_pairs([(TEXT,)], [TEXT])
    token_ids = example.prompt_ids + example.target_ids
    assert backbone.tokenizer.decode([token_ids]) == [f"<|user|>{TEXT}<|end|><|assistant|>{TEXT}<|end|>"]
    token_strings = backbone.tokenizer.hf_tokenizer.convert_ids_to_tokens(token_ids)
    assert [token for token in token_strings if token in CONTROL_TOKENS] == [
        "<|user|>",
        "<|end|>",
        "<|assistant|>",
        "<|end|>",
    ]
    assert [token for token in token_strings if token in VOCABULARY_TOKENS] == VOCABULARY_TOKENS * 2


def test_without_chat_added_tokens_are_vocabulary_and_preserve_text(backbone):
    (token_ids,) = backbone.tokenizer.encode([TEXT])
    assert token_ids == backbone.tokenizer.hf_tokenizer.encode(TEXT, add_special_tokens=False)
    assert backbone.tokenizer.decode([token_ids]) == [TEXT]
