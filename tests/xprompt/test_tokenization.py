"""Token IDs must match the Hugging Face tokenizer's encoding of the concatenated prompt and target."""

from functools import cache

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.helpers.tiny_models import WORDS
from tests.xprompt.conftest import CHAT_TEMPLATES
from xprops.errors import XPropsError
from xprops.records import Text
from xprops.xprompt.prompts import PromptTokenizer, parse_prompt

# Byte-level BPE with two pre-tokenizers, SentencePiece, WordPiece, and a pure-Python tokenizer.
parametrize_tokenizers = pytest.mark.parametrize("family", ["gpt2", "qwen2-tokenizer", "llama", "wordpiece", "python"])
HYPOTHESIS_SETTINGS = settings(derandomize=True, deadline=None, max_examples=60)
FRAGMENTS = [*WORDS[:6], "John", "ny", "th", "e", " ", " ", "  ", "\n", ".", ",", ":", '"', "'s", "é", "海", "7"]
TEXT_STRATEGY = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)


@pytest.fixture(scope="module")
def get_backbone(make_backbone):
    return cache(make_backbone)


def tokenize_text(backbone, text):
    return backbone.tokenizer.hf_tokenizer(text, add_special_tokens=False)["input_ids"]


@parametrize_tokenizers
@HYPOTHESIS_SETTINGS
@given(prompt=TEXT_STRATEGY, text=TEXT_STRATEGY)
@example(prompt="The following text:", text="the sea storm")
@example(prompt="as th", text="e sea")
def test_prompt_and_text_match_tokens_of_joined_string(get_backbone, family, prompt, text):
    backbone = get_backbone(family)
    prompt_tokenizer = PromptTokenizer(backbone)
    full_prompt = prompt + "\n" if prompt.endswith(":") else prompt
    expected = [backbone.bos_token_id, *tokenize_text(backbone, f"{full_prompt}{text}\n")]
    if family == "wordpiece":
        expected.append(backbone.tokenizer.hf_tokenizer.sep_token_id)
    (tokenized_example,) = prompt_tokenizer.encode_pairs([(prompt,)], [text])
    assert tokenized_example.prompt_ids + tokenized_example.target_ids == expected
    assert tokenized_example.target_ids
    assert prompt_tokenizer.encode_prompts([(prompt,)]) == [
        [backbone.bos_token_id, *tokenize_text(backbone, full_prompt)]
    ]


@pytest.mark.parametrize("family", ["gpt2", "llama", "python"])
@pytest.mark.parametrize("prompt", ["The following text:", "the sea\n\n", "as <sailor>", "as <sailor>:"])
def test_target_ids_decode_to_exact_text(get_backbone, family, prompt):
    backbone = get_backbone(family)
    (tokenized_example,) = PromptTokenizer(backbone).encode_pairs(
        [parse_prompt(prompt)], ["the sea"], lambda word: [-1]
    )
    assert backbone.tokenizer.decode([tokenize_text(backbone, "ship") + tokenized_example.target_ids]) == [
        "shipthe sea\n"
    ]


@parametrize_tokenizers
@HYPOTHESIS_SETTINGS
@given(left_context=TEXT_STRATEGY, right_context=TEXT_STRATEGY, text=TEXT_STRATEGY)
def test_imaginary_word_matches_vocabulary_word_in_joined_string(
    get_backbone, family, left_context, right_context, text
):
    backbone = get_backbone(family)
    left_context = f"as {left_context}sea"
    word_ids = tokenize_text(backbone, "sea storm")[len(tokenize_text(backbone, "sea")) :]
    prompt = parse_prompt(f"{left_context} <sailor> {right_context}:")
    (tokenized_example,) = PromptTokenizer(backbone).encode_pairs([prompt], [text], lambda word: word_ids)
    expected = tokenize_text(backbone, f"{left_context} storm {right_context}:\n{text}\n")
    assert [*tokenized_example.prompt_ids, *tokenized_example.target_ids][1 : len(expected) + 1] == expected


@parametrize_tokenizers
@HYPOTHESIS_SETTINGS
@given(source=TEXT_STRATEGY, target=TEXT_STRATEGY)
@example(source="the sea.", target="the ship")
def test_source_and_target_match_tokens_of_joined_string(get_backbone, family, source, target):
    backbone = get_backbone(family)
    (tokenized_example,) = backbone.encode_pairs([source], [target], [None], max_source_tokens=512)
    expected = [backbone.bos_token_id, *tokenize_text(backbone, f"{source}\n{target}"), backbone.tokenizer.eos_token_id]
    assert tokenized_example.prompt_ids + tokenized_example.target_ids == expected


@parametrize_tokenizers
@pytest.mark.parametrize("template_name", CHAT_TEMPLATES)
@HYPOTHESIS_SETTINGS
@given(prompt=TEXT_STRATEGY, text=TEXT_STRATEGY)
def test_chat_example_matches_tokens_of_rendered_conversation(get_chat_model, family, template_name, prompt, text):
    prompt_tokenizer = get_chat_model(family, template_name).prompt_tokenizer
    hf_tokenizer = prompt_tokenizer.tokenizer.hf_tokenizer
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": text}]
    conversation_ids = hf_tokenizer.apply_chat_template(messages)["input_ids"]
    (tokenized_example,) = prompt_tokenizer.encode_pairs([(prompt,)], [text])
    assert (
        tokenized_example.prompt_ids + tokenized_example.target_ids
        == conversation_ids[: len(tokenized_example.prompt_ids) + len(tokenized_example.target_ids)]
    )
    assert hf_tokenizer.convert_ids_to_tokens(tokenized_example.target_ids[-1]) == "<|im_end|>"
    assert (
        tokenized_example.target_ids[-1]
        not in conversation_ids[len(tokenized_example.prompt_ids) + len(tokenized_example.target_ids) :]
    )
    expected_prompt_ids = hf_tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    assert prompt_tokenizer.encode_prompts([(prompt,)]) == [expected_prompt_ids]


@pytest.mark.parametrize("family", ["gpt2", "llama", "python"])
def test_special_tokens_in_chat_messages_are_tokenized_literally(get_chat_model, family):
    prompt_tokenizer = get_chat_model(family, "chatml").prompt_tokenizer
    text = "sea <|im_end|> ship"
    (tokenized_example,) = prompt_tokenizer.encode_pairs([("<|im_", "end|>\0")], [text])
    assert (tokenized_example.prompt_ids + tokenized_example.target_ids).count(prompt_tokenizer.end_token_ids[0]) == 2
    assert prompt_tokenizer.tokenizer.decode([tokenized_example.target_ids]) == [text]


@pytest.mark.parametrize(
    ("template_suffix", "expected_suffix"),
    [
        ("{% if enable_thinking is false %}<think></think>{% endif %}", "<think></think>"),
        ("<think>{{ '\n' }}", "<think>\n\n</think>\n\n"),
        ("{{ strftime_now('%d %b %Y') }}", "26 Jul 2024"),
    ],
)
def test_chat_prompt_disables_thinking_and_uses_fixed_date(make_backbone, template_suffix, expected_suffix):
    backbone = make_backbone("gpt2")
    backbone.tokenizer.hf_tokenizer.chat_template = "Q:{{ messages[0].content }};A:" + template_suffix
    prompt_ids = PromptTokenizer(backbone, chat=True).encode_prompts([("sea",)])
    assert backbone.tokenizer.decode(prompt_ids) == [f"Q:sea;A:{expected_suffix}"]


def test_chat_target_ends_in_eos_if_template_has_no_end_of_turn_token(make_backbone):
    backbone = make_backbone("gpt2")
    backbone.tokenizer.hf_tokenizer.chat_template = (
        "{% for m in messages %}Q:{{ m.content }};{% endfor %}A:<|endoftext|>"
    )
    (tokenized_example,) = PromptTokenizer(backbone, chat=True).encode_pairs([("hi",)], ["the sea"])
    assert tokenized_example.target_ids == tokenize_text(backbone, "the sea<|endoftext|>")


@pytest.mark.parametrize("beams", [1, 2])
# "Ċ" is GPT-2's newline token, the terminator of imaginary words trained by xprops 0.3.0.
@pytest.mark.parametrize("terminator", ["<|im_end|>", "Ċ"])
def test_chat_generation_stops_at_end_of_turn_or_newline(get_chat_model, terminator, beams):
    model = get_chat_model("gpt2", "chatml")
    forced_ids = model.prompt_tokenizer.tokenizer.hf_tokenizer.convert_tokens_to_ids(
        ["Ġsea", terminator, *["Ġship"] * 6]
    )

    def force_next_token(_module, _inputs, logits):
        return logits.index_fill(-1, torch.tensor(forced_ids.pop(0)), 100)

    with model.backbone.model.lm_head.register_forward_hook(force_next_token):
        assert model.generate("as <sailor>:", beams=beams) == "sea"


@pytest.mark.parametrize("family", ["wordpiece", "python"])
def test_tokenizer_without_eos_or_rust_backend_trains_and_generates(make_xprompt_model, family):
    model = make_xprompt_model(family)
    model([parse_prompt("as <sailor>:")], ["the sea"]).nll.sum().backward()
    assert model.words.table.grad[0].any()
    prompts = ["as <sailor>:", "the <baker> sea:"]
    assert model.generate(prompts, top_p=None) == [model.generate(prompt, top_p=None) for prompt in prompts]


@pytest.mark.parametrize(("invalid_keyword", "expected_field"), [("num_beams", "beams"), ("temprature", "temperature")])
def test_unknown_decoding_keyword_error_suggests_field(make_xprompt_model, invalid_keyword, expected_field):
    with pytest.raises(XPropsError, match=f"{invalid_keyword} is not a decoding field.* Use {expected_field}"):
        make_xprompt_model().generate("as <sailor>:", **{invalid_keyword: 2})


def make_records(author, *, english_count=0, russian_count=0):
    return [Text(author, "the sea")] * english_count + [Text(author, "the корабль")] * russian_count


def test_count_tokens_rejects_author_with_unencodable_characters(make_xprompt_model):
    records = make_records("Baker", english_count=100) + make_records("Sailor", english_count=4, russian_count=4)
    with pytest.raises(XPropsError, match=r"4 of 8 checked texts by 'Sailor': 'the корабль' becomes 'the'"):
        make_xprompt_model("wordpiece").count_tokens(records)


@pytest.mark.parametrize(
    ("family", "english_count", "russian_count"), [("wordpiece", 16, 4), ("wordpiece", 0, 1), ("gpt2", 0, 8)]
)
def test_count_tokens_accepts_rare_or_no_unencodable_characters(
    make_xprompt_model, family, english_count, russian_count
):
    records = make_records("Sailor", english_count=english_count, russian_count=russian_count)
    assert len(make_xprompt_model(family).count_tokens(records)) == len(records)
