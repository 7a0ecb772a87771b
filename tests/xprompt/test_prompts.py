import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from xprops.errors import XPropsError
from xprops.xprompt.prompts import PromptTokenizer, WordReference, parse_prompt
from xprops.xprompt.templates import Templates, render_template
from xprops.xprompt.words import make_unique_word_name

WORD = WordReference.from_name("sailor")


@pytest.mark.parametrize("family", ["gpt2", "llama"])  # byte-level BPE, and SentencePiece
@pytest.mark.parametrize(
    "text", ["the style of {} is clear", "in the style of {}, the sea", "{} is bright", "the {} {} ship", 'of "{}"']
)
def test_tokens_around_imaginary_word_match_vocabulary_word(make_backbone, family, text):
    backbone = make_backbone(family)
    (actual_ids,) = PromptTokenizer(backbone).encode_prompts(
        [parse_prompt(text.replace("{}", "<sailor>"))], lambda word: [-1]
    )
    reference_text = text.replace("{}", "storm")
    encoding = backbone.tokenizer.hf_tokenizer(reference_text, add_special_tokens=False, return_offsets_mapping=True)
    ids_with_offsets = list(zip(encoding["input_ids"], encoding["offset_mapping"], strict=True))
    word_mask = [
        reference_text[start:end].strip() in "storm" and "storm" in reference_text[max(0, start - 4) : end + 4]
        for _, (start, end) in ids_with_offsets
    ]
    assert [token_id for token_id in actual_ids[1:] if token_id >= 0] == [
        token_id for (token_id, _), is_word_token in zip(ids_with_offsets, word_mask, strict=True) if not is_word_token
    ]
    assert actual_ids.count(-1) == text.count("{}")


def test_letters_adjacent_to_word_are_preserved(make_backbone):
    backbone = make_backbone("gpt2")
    (token_ids,) = PromptTokenizer(backbone).encode_prompts([parse_prompt("as <sailor>ny sea")], lambda word: [-1])
    word_index = token_ids.index(-1)
    assert backbone.tokenizer.decode([token_ids[1:word_index], token_ids[word_index + 1 :]]) == ["as", "ny sea"]


def test_parse_prompt_handles_words_blends_and_escapes():
    assert parse_prompt(r"a <sailor> \<b> 1 < 2 > 0") == ("a ", WORD, " ", "<b>", " 1 < 2 > 0")
    assert parse_prompt("<a:0.7 + b:-.3>")[1] == WordReference((("a", 0.7), ("b", -0.3)))
    assert parse_prompt("<a+b>")[1] == WordReference((("a", 0.5), ("b", 0.5)))


def test_optional_clause_is_omitted_for_none_value():
    template = "By {word}[ on {keyword}]:"
    assert render_template(template, word=WORD, keyword="tea") == ("By ", WORD, " on ", "tea", ":")
    assert render_template(template, word=WORD, keyword=None) == ("By ", WORD, ":")


@settings(derandomize=True, deadline=None)
@given(st.text("ab {}[]<>$"), st.text("ab {}[]<>$\\"))
def test_escaped_literals_and_slot_values_are_preserved(literal, value):
    escaped_literal = "".join(character * 2 if character in "{}[]" else character for character in literal)
    assert "".join(render_template(f"{escaped_literal} {{keyword}}", keyword=value)) == f"{literal} {value}"


@pytest.mark.parametrize(
    ("template", "expected_message"),
    [
        ("no slot", "has no {word} slot"),
        ("{word} {topic}", "unknown slot {topic}"),
        ("{word} [x", "unclosed"),
        ("{word} }", "unmatched }"),
    ],
)
def test_invalid_template_raises_specific_error(template, expected_message):
    with pytest.raises(XPropsError, match=expected_message):
        Templates(train=[template]).validate(learns_words=True)


@pytest.mark.parametrize("author", ["Katy Perry", "007", "_x_", "李白", "???", "a/b<c>", "नरेंद्र"])
def test_derived_word_name_is_parseable_and_unique(author):
    word_name = make_unique_word_name(author, ())
    assert parse_prompt(f"<{word_name}>")[1] == WordReference.from_name(word_name)
    assert make_unique_word_name(author, [word_name]) == f"{word_name}_2"


def test_chat_prompt_matches_apply_chat_template(make_backbone):
    backbone = make_backbone("gpt2")
    with pytest.raises(XPropsError, match="has no chat template"):
        PromptTokenizer(backbone, chat=True)
    hf_tokenizer = backbone.tokenizer.hf_tokenizer
    hf_tokenizer.chat_template = (
        "<|endoftext|>user\n{{ messages[0].content }}<|endoftext|>{% if add_generation_prompt %}model:{% endif %}"
    )
    prompt_tokenizer = PromptTokenizer(backbone, chat=True)
    messages = [{"role": "user", "content": "the sea:"}]
    expected = hf_tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert prompt_tokenizer.encode_prompts([("the sea:",)]) == [expected]
    assert prompt_tokenizer.encode_prompts([("<|endoftext|>",)])[0].count(hf_tokenizer.eos_token_id) == 2
