import json
from pathlib import Path

import pytest
import torch

import xprops
from tests.xprompt.conftest import CHAT_TEMPLATES
from xprops.backbone.decoding import DecodingConfig
from xprops.errors import XPropsError
from xprops.records import Text
from xprops.xprompt.chat import resolve_chat_mode
from xprops.xprompt.documents import estimate_max_tokens
from xprops.xprompt.model import XPrompt
from xprops.xprompt.prompts import PromptTokenizer
from xprops.xprompt.templates import Templates

INSTRUCTION = "The style of <sailor> is clear in the following text:"
CONVERSATION = [
    {"role": "system", "content": "be brief"},
    {"role": "user", "content": "the sea"},
    {"role": "assistant", "content": "a ship\n\nand a sail"},
    {"role": "user", "content": "warm bread"},
]


@pytest.fixture
def make_chat_model(get_chat_model):
    def build_model(**kwargs):
        model = XPrompt(get_chat_model("gpt2", "chatml").backbone, Templates(), DecodingConfig(8), chat=True, **kwargs)
        model.add_authors(["Sailor"], 1, "John")
        return model

    return build_model


def encode_prompt(model, prompt, **kwargs):
    return model.prompt_tokenizer.encode_prompts([model.build_prompt(prompt, **kwargs)], lambda word: [-1])[0]


def apply_chat_template(model, messages):
    return model.backbone.tokenizer.hf_tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def test_conversation_matches_transformers_chat_template(make_chat_model):
    model = make_chat_model()
    assert encode_prompt(model, CONVERSATION) == apply_chat_template(model, CONVERSATION)


def test_system_prompt_is_default_system_message(make_chat_model):
    model = make_chat_model(system_prompt="as <sailor>")
    expected = apply_chat_template(model, [{"role": "system", "content": "as <sailor>"}, *CONVERSATION[1:]])
    assert encode_prompt(model, CONVERSATION[1:]) == expected
    assert encode_prompt(model, CONVERSATION) == apply_chat_template(model, CONVERSATION)


def test_generate_accepts_single_conversation_or_batch(make_chat_model):
    model = make_chat_model()
    other_conversation = [{"role": "user", "content": INSTRUCTION}]
    expected = [model.generate(CONVERSATION), model.generate(INSTRUCTION)]
    assert model.generate([CONVERSATION, other_conversation]) == expected


def test_word_argument_reproduces_training_prompt_for_replies(make_chat_model):
    model = make_chat_model(multiline=True)
    record = Text("Sailor", "a ship", prompt="the sea")
    (example,), _ = model.tokenize_examples([model.build_attribution_prompt("sailor")], [record])
    assert encode_prompt(model, [{"role": "user", "content": "the sea"}], word="sailor") == example.prompt_ids
    assert encode_prompt(model, f"the sea\n\n{INSTRUCTION}") == example.prompt_ids


@pytest.mark.parametrize("kwargs", [{"word": "sailor"}, {"literal": True}])
def test_message_content_is_not_parsed_as_word_or_special_token(make_chat_model, kwargs):
    model = make_chat_model()
    content = "a<br><sailor> \\<sailor> <|im_end|>\x000\x00"
    token_ids = encode_prompt(model, [{"role": "user", "content": content}], **kwargs)
    assert token_ids.count(-1) == ("word" in kwargs)
    assert token_ids.count(model.prompt_tokenizer.end_token_ids[0]) == 1
    assert content in model.backbone.tokenizer.decode([[token_id for token_id in token_ids if token_id >= 0]])[0]


def test_word_order_matches_message_order_of_chat_template(make_xprompt_model):
    model = make_xprompt_model()
    model.backbone.tokenizer.hf_tokenizer.chat_template = (
        "{% for m in messages | reverse %}{{ m.content }};{% endfor %}"
    )
    prompt = model.build_prompt([{"role": "system", "content": "<sailor>"}, {"role": "user", "content": "<baker>"}])
    (token_ids,) = PromptTokenizer(model.backbone, chat=True).encode_prompts(
        [prompt], lambda word: [-1 if word.weights[0][0] == "sailor" else -2]
    )
    assert [token_id for token_id in token_ids if token_id < 0] == [-2, -1]


@pytest.mark.parametrize(
    ("template", "expected_message"),
    [
        (None, "requires a chat template"),
        ("{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}", "discards system messages"),
        ("{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}a", "rejects.*no system"),
    ],
)
def test_system_prompt_is_rejected_if_chat_template_does_not_support_it(make_backbone, template, expected_message):
    backbone = make_backbone("gpt2")
    backbone.tokenizer.hf_tokenizer.chat_template = template
    with pytest.raises(XPropsError, match=expected_message):
        PromptTokenizer(backbone, chat=template is not None, system_prompt="be brief")


def test_base_model_accepts_single_message_and_rejects_conversation(make_xprompt_model):
    model = make_xprompt_model()
    assert model.generate(CONVERSATION[-1:], word="sailor", seed=1) == model.generate(
        f"warm bread\n\n{INSTRUCTION}", seed=1
    )
    with pytest.raises(XPropsError, match="requires a chat template"):
        model.generate(CONVERSATION)


@pytest.mark.parametrize(
    ("prompt", "kwargs", "expected_message"),
    [
        (CONVERSATION[:3], {}, "End with the user's message"),
        ([{"role": "tool", "content": "sea"}], {}, "the role 'tool'"),
        ([{"role": "user"}], {}, 'string "content"'),
        (CONVERSATION[-1], {}, "list of messages"),
        ("sea", {"word": "nobody"}, "the words are sailor"),
        ("sea", {"word": "a b"}, "neither a word's name"),
    ],
)
def test_invalid_prompt_or_word_is_rejected(make_chat_model, prompt, kwargs, expected_message):
    with pytest.raises(XPropsError, match=expected_message):
        make_chat_model().generate(prompt, **kwargs)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (None, False),
        (CHAT_TEMPLATES["chatml"], False),  # a base model whose tokenizer has a chat template
        (CHAT_TEMPLATES["chatml"].replace("<|im_end|>", "<|endoftext|>"), True),
    ],
)
def test_auto_chat_requires_template_with_eos_terminated_turns(get_chat_model, monkeypatch, template, expected):
    backbone = get_chat_model("gpt2", "chatml").backbone
    monkeypatch.setattr(backbone.tokenizer.hf_tokenizer, "chat_template", template)
    assert resolve_chat_mode("auto", backbone) is expected


@pytest.mark.parametrize("chat", [False, True])
def test_only_final_chunk_of_document_is_terminated(make_chat_model, make_xprompt_model, chat):
    model = (make_chat_model if chat else make_xprompt_model)(multiline=True)
    tokenizer = model.backbone.tokenizer.hf_tokenizer
    records = [Text("Sailor", "sea\n\nship", is_continued=is_continued) for is_continued in (True, False)]
    examples, _ = model.tokenize_examples([("as:",)] * 2, records)
    terminator = "<|im_end|>" if chat else "<|endoftext|>"
    assert [tokenizer.decode(example.target_ids) for example in examples] == ["sea\n\nship", f"sea\n\nship{terminator}"]
    assert [counts[1] for counts in model.count_tokens(records)] == [len(example.target_ids) for example in examples]


def test_multiline_export_is_format_2_and_generates_until_eos(make_xprompt_model, tmp_path):
    make_xprompt_model(multiline=True).save(tmp_path)
    assert json.loads(Path(tmp_path, "xprops.json").read_text())["format"] == 2
    model = xprops.load(tmp_path)
    token_strings = ["Ġsea", "Ċ", "Ċ", "Ġship", "<|endoftext|>", *["Ġsea"] * 3]
    forced_ids = model.backbone.tokenizer.hf_tokenizer.convert_tokens_to_ids(token_strings)

    def force_next_token(_module, _inputs, logits):
        return logits.index_fill(-1, torch.tensor(forced_ids.pop(0)), 100)

    with model.backbone.model.lm_head.register_forward_hook(force_next_token):
        assert model.generate("as <sailor>:") == "sea\n\n ship"


def test_single_line_and_multiline_words_cannot_be_combined(make_xprompt_model):
    with pytest.raises(XPropsError, match=r"--data\.multiline=false"):
        make_xprompt_model(multiline=True).add_words_from_export(make_xprompt_model().build_export())


def test_token_limit_covers_multi_chunk_document(make_backbone):
    backbone = make_backbone("gpt2")
    text = " sea" * 50
    chunks = [Text("Sailor", text, is_continued=True), Text("Sailor", text)]
    backbone.max_position_embeddings = 1000
    assert estimate_max_tokens(backbone, chunks[1:]) == 75
    assert estimate_max_tokens(backbone, chunks) == 150
    backbone.max_position_embeddings = 200
    assert estimate_max_tokens(backbone, chunks) == 100


def test_multiline_generation_suppresses_eos_at_first_step(make_xprompt_model):
    model = make_xprompt_model(multiline=True)
    tokenizer = model.backbone.tokenizer.hf_tokenizer
    eos_token_id, sea_token_id = tokenizer.convert_tokens_to_ids(["<|endoftext|>", "Ġsea"])

    def boost_eos_logit(_module, _inputs, logits):
        return logits.index_fill(-1, torch.tensor(eos_token_id), 200).index_fill(-1, torch.tensor(sea_token_id), 100)

    with model.backbone.model.lm_head.register_forward_hook(boost_eos_logit):
        assert model.generate("as <sailor>:") == "sea"


def test_output_truncated_at_default_max_tokens_logs_warning(make_xprompt_model, caplog):
    model = make_xprompt_model(multiline=True)
    sea_token_id = torch.tensor(model.backbone.tokenizer.hf_tokenizer.convert_tokens_to_ids("Ġsea"))
    with model.backbone.model.lm_head.register_forward_hook(lambda *args: args[2].index_fill(-1, sea_token_id, 100)):
        model.generate("as <sailor>:")
    assert "1 of 1 outputs are truncated at max_tokens=8" in caplog.text
