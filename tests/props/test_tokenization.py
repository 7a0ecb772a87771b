"""Lossy tokenization, language tokens, and the generation limit."""

from types import SimpleNamespace

import pytest
import torch

from datamodules.corpus import Corpus
from datamodules.task import TaskDataModule
from xprops.backbone.config import BackboneConfig
from xprops.backbone.decoding import DecodingConfig
from xprops.baselines import FullTuning
from xprops.errors import XPropsError
from xprops.props.model import AdaptedModel
from xprops.props.tasks import TaskDefaults
from xprops.props.token_counts import TokenCounts
from xprops.records import Example


class ListDataModule(TaskDataModule):
    def __init__(self, examples, model, metrics=(), **kwargs):
        super().__init__(**kwargs)
        self.examples = examples
        self.set_model(model)
        self.trainer = SimpleNamespace(lightning_module=SimpleNamespace(text_metrics=metrics))

    def read(self):
        return Corpus({"train": self.examples, "validation": [], "test": []})


@pytest.fixture
def build_model(tiny_model_path):
    def build_adapted_model(family, max_tokens=None, max_target_tokens=8):
        backbone_config = BackboneConfig(tiny_model_path(family), dtype="float32")
        tasks = {"copy": TaskDefaults("copy")}
        decoding = DecodingConfig(max_tokens)
        return AdaptedModel(
            backbone_config, torch.device("cpu"), FullTuning(), tasks, decoding, 32, max_target_tokens
        ).eval()

    return build_adapted_model


def make_example(source="the sea", target="the ship", languages=None):
    return Example(source, target, {}, "copy", languages)


@pytest.mark.parametrize("text", ["sea\n  ship", "sea\tship", "{sea}", "корабль"])
@pytest.mark.parametrize("field_name", ["source", "target"])
def test_frequent_lossy_tokenization_is_rejected(build_model, field_name, text):
    examples = [make_example(**{field_name: text}), make_example()]
    model = build_model("t5")
    with pytest.raises(XPropsError, match=f"50% of the {field_name}s in task 'copy'"):
        ListDataModule(examples, model).get_token_counts("train")
    assert len(ListDataModule(examples, model, max_unwritable=1).get_token_counts("train")) == 2
    assert len(ListDataModule(examples, build_model("bart")).get_token_counts("train")) == 2


def test_source_with_one_dropped_newline_is_lossy_but_not_severely_lossy(build_model):
    (counts,) = build_model("t5").count_tokens([make_example("the sea " * 9 + "storm\nthe ship")])
    token_counts = TokenCounts(*counts)
    lossy_flags = (token_counts.source_lossy, token_counts.source_severely_lossy, token_counts.target_lossy)
    assert lossy_flags == (True, False, False)


@pytest.mark.parametrize("family", ["llama", "gpt2", "python"])
def test_lossless_causal_tokenizer_is_not_flagged_as_lossy(build_model, family):
    (counts,) = build_model(family).count_tokens([make_example("海\n\tship", "корабль:\n  {sea}")])
    assert not any((TokenCounts(*counts).source_lossy, TokenCounts(*counts).target_lossy))


@pytest.mark.parametrize(
    ("target_language", "expected_language_code"), [("fr", "fra_Latn"), ("es", "spa_Latn"), ("zho_Hant", "zho_Hant")]
)
def test_nllb_example_contains_language_tokens(build_model, target_language, expected_language_code):
    model = build_model("nllb")
    (example,) = model.tokenize_examples([make_example(languages=("de", target_language))])
    hf_tokenizer = model.backbone.tokenizer.hf_tokenizer
    assert hf_tokenizer.convert_ids_to_tokens([example.prompt_ids[0], *example.decoder_start_ids]) == [
        "deu_Latn",
        "</s>",
        expected_language_code,
    ]
    with pytest.raises(XPropsError, match="Use one of zho_Hans, zho_Hant"):
        model.tokenize_examples([make_example(languages=("de", "zh"))])


@pytest.mark.parametrize("family", ["t5", "gpt2"])
def test_languages_are_rejected_without_language_tokens(build_model, family):
    model, examples = build_model(family), [make_example(languages=("de", "fr"))]
    with pytest.raises(XPropsError, match="has no language tokens"):
        ListDataModule(examples, model).get_token_counts("train")
    with pytest.raises(XPropsError, match="has no language tokens"):
        model.generate("the sea", languages=("de", "fr"))
    assert len(ListDataModule(examples, model, metrics=["language"]).get_token_counts("train")) == 1


@pytest.mark.parametrize(
    ("max_tokens", "target_length", "expected"), [(None, 3, 9), (None, 150, 151), (None, 2000, 1022), (5, 150, 5)]
)
def test_generation_limit_covers_longest_target(build_model, max_tokens, target_length, expected):
    model = build_model("bart", max_tokens)
    model.extend_generation_limit([make_example(target="sea"), make_example(target=" sea" * target_length)])
    assert model.build_export().config["decoding"]["max_tokens"] == expected


def test_truncated_target_has_no_eos(build_model):
    model = build_model("bart")
    complete_example, truncated_example = model.tokenize_examples(
        [make_example(target=" sea" * token_count) for token_count in (8, 9)]
    )
    assert complete_example.target_ids[-1] == model.backbone.tokenizer.eos_token_id
    assert model.backbone.tokenizer.eos_token_id not in truncated_example.target_ids


@pytest.mark.parametrize("family", ["bart", "gpt2"])
@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("emits_eos", [False, True])
def test_outputs_at_max_tokens_are_reported_as_truncated(build_model, family, beams, emits_eos):
    model = build_model(family)
    eos_token_id = torch.tensor(model.backbone.tokenizer.eos_token_id)
    model.backbone.model.lm_head.register_forward_hook(
        lambda _module, _inputs, logits: logits.index_fill(-1, eos_token_id, 100 if emits_eos else -100)
    )
    (output,) = model.generate_outputs([make_example()], DecodingConfig(3, beams))
    assert output.is_truncated == (not emits_eos)


def test_unknown_decoding_keyword_names_field(build_model):
    with pytest.raises(XPropsError, match="Use beams"):
        build_model("bart").generate("the sea", num_beams=2)
