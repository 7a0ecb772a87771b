import time
from collections import defaultdict

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from tests.props.conftest import make_adapted_model  # noqa: F401 (a fixture)
from tests.xprompt.conftest import make_xprompt_model  # noqa: F401 (a fixture)
from xprops.backbone.decoding import FORMAT_1_FIELDS, DecodingConfig, GeneratedTokenPenalty, merge_decoding_configs
from xprops.backbone.streaming import (
    ACTIVE_CALLBACKS,
    GenerationCallbacks,
    IncrementalDetokenizer,
    use_generation_callbacks,
)
from xprops.errors import XPropsError
from xprops.props.generator import Props

SOURCES = ["the sea", "warm bread oven flour", "bright moon comet", "sail"]
MIXED_CONFIGS = [
    DecodingConfig(3),
    DecodingConfig(12, top_p=0.9, temperature=0.7, repetition_penalty=1.5),
    DecodingConfig(9, repetition_penalty=2.0),
    DecodingConfig(6, top_p=0.5),
]


def encode_sources(backbone):
    return backbone.encode_pairs(SOURCES, [""] * len(SOURCES), [None] * len(SOURCES), 32)


def record_batch_sizes(backbone):
    batch_sizes = []
    lm_head = backbone.model.get_output_embeddings()
    lm_head.register_forward_hook(lambda _, inputs, logits: batch_sizes.append(len(logits)))
    return batch_sizes


@pytest.mark.parametrize("family", ["gpt2", "llama", "bloom", "bart"])
def test_mixed_batch_matches_separate_generation(make_backbone, family):
    backbone = make_backbone(family)
    examples = encode_sources(backbone)
    expected = [
        backbone.generate_outputs([example], config, [seed])[0]
        for seed, (example, config) in enumerate(zip(examples, MIXED_CONFIGS, strict=True))
    ]
    tokens_by_example = defaultdict(list)
    callbacks = GenerationCallbacks(lambda token: tokens_by_example[token.example_index].append(token), lambda _: False)
    with use_generation_callbacks(callbacks):
        assert backbone.generate_outputs(examples, merge_decoding_configs(MIXED_CONFIGS), range(4)) == expected
    for index, (text, is_truncated) in enumerate(expected):
        assert "".join(token.text for token in tokens_by_example[index]) == text
        assert [token.finish_reason for token in tokens_by_example[index] if token.finish_reason] == [
            "length" if is_truncated else "stop"
        ]


def test_cancelled_sequence_is_removed_from_batch(make_backbone):
    backbone = make_backbone("gpt2")
    examples = encode_sources(backbone)
    expected = backbone.generate(examples, DecodingConfig(6), ())
    batch_sizes = record_batch_sizes(backbone)
    callbacks = GenerationCallbacks(lambda _: None, lambda index: index == 1 and len(batch_sizes) >= 2)
    with use_generation_callbacks(callbacks):
        texts = backbone.generate(examples, DecodingConfig(6), ())
    assert batch_sizes == [4, 4, 3, 3, 3, 3]
    assert texts[:1] + texts[2:] == expected[:1] + expected[2:]


def test_configs_with_different_beams_cannot_merge():
    with pytest.raises(XPropsError, match="may differ only in"):
        merge_decoding_configs([DecodingConfig(), DecodingConfig(beams=2)])


def test_repetition_penalty_matches_transformers_on_generated_tokens():
    scores = torch.randn(2, 9, generator=torch.Generator().manual_seed(0))
    input_ids = torch.tensor([[8, 1, 2, 2], [8, 3, 4, 5]])
    expected = RepetitionPenaltyLogitsProcessor(1.3)(input_ids[:, 1:], scores.clone())
    assert torch.equal(GeneratedTokenPenalty(1.3, num_generated=3)(input_ids, scores), expected)


def test_export_stores_repetition_penalty_only_if_set(make_xprompt_model):  # noqa: F811
    model = make_xprompt_model()
    assert tuple(model.build_export().config["decoding"]) == FORMAT_1_FIELDS
    model.decoding = DecodingConfig(repetition_penalty=1.2)
    assert DecodingConfig(**model.build_export().config["decoding"]) == model.decoding


@pytest.mark.parametrize("family", ["gpt2", "llama", "python"])
def test_detokenizer_emits_complete_characters_and_strips_whitespace(make_backbone, family):
    tokenizer = make_backbone(family).tokenizer
    (token_ids,) = tokenizer.encode([" \n café 海 the\n\n🙂 sea \n"])
    detokenizer = IncrementalDetokenizer(tokenizer, is_single_line=False)
    text_chunks = [
        detokenizer.decode_new_text(token_ids[:token_count], is_final=token_count == len(token_ids))
        for token_count in range(1, len(token_ids) + 1)
    ]
    assert "".join(text_chunks) == "café 海 the\n\n🙂 sea"
    assert sum(map(bool, text_chunks)) >= 4


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_xprompt_concatenated_stream_matches_generate(make_xprompt_model, family):  # noqa: F811
    model = make_xprompt_model(family)
    for kwargs in [{"top_p": None}, {"beams": 2}, *({"seed": seed, "max_tokens": 24} for seed in range(6))]:
        assert "".join(model.stream_text("as <sailor>:", **kwargs)) == model.generate("as <sailor>:", **kwargs)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_props_concatenated_stream_matches_generate(make_adapted_model, family):  # noqa: F811
    model = make_adapted_model(family, Props(), perturbation_std=0.1)
    for kwargs in [{"task": "copy"}, {"task": "reverse", "beams": 2}]:
        assert "".join(model.stream_text("the sea", **kwargs)) == model.generate("the sea", **kwargs)


def test_generate_during_stream_does_not_affect_either_output(make_adapted_model):  # noqa: F811
    model = make_adapted_model("gpt2", Props(), perturbation_std=0.3)
    expected = [model.generate("the sea", task=task, max_tokens=40) for task in ("copy", "reverse")]
    stream = model.stream_text("the sea", task="copy", max_tokens=40)
    first_chunk = next(stream)
    other_text = model.generate("the sea", task="reverse", max_tokens=40)
    assert [first_chunk + "".join(stream), other_text] == expected


def test_closing_stream_stops_generation(make_xprompt_model):  # noqa: F811
    model = make_xprompt_model()
    batch_sizes = record_batch_sizes(model.backbone)

    def wait_for_cancellation(*_):
        deadline = time.monotonic() + 30
        while len(batch_sizes) == 4 and not ACTIVE_CALLBACKS.get().is_cancelled(0) and time.monotonic() < deadline:
            time.sleep(0.001)

    hook = model.backbone.model.register_forward_hook(wait_for_cancellation)
    stream = model.stream_text("as <sailor>:", top_p=None, max_tokens=50)
    next(stream)
    stream.close()
    assert len(batch_sizes) <= 4
    hook.remove()
    model.generate("as <sailor>:", top_p=None, max_tokens=8)
    assert len(batch_sizes) > 8  # Without cancellation, generation runs for more than 4 steps.


def test_stream_propagates_generation_errors(make_xprompt_model):  # noqa: F811
    with pytest.raises(XPropsError, match="nobody"):
        list(make_xprompt_model().stream_text("as <nobody>:"))
