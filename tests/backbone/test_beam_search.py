"""Beam search outputs are unchanged when finished examples are removed from the batch."""

import math
from dataclasses import replace
from random import Random

import pytest
import torch

from tests.helpers.tiny_models import make_task_rows
from tests.props.conftest import EXAMPLES, make_adapted_model  # noqa: F401 (a fixture)
from tests.props.test_methods import METHODS
from xprops.backbone import generation
from xprops.backbone.decoding import DecodingConfig

NUM_BEAMS = 3


def force_eos_pseudorandomly(model, eos_token_id):
    """Make EOS the argmax at about 20% of the steps, so that examples finish at different steps."""

    def add_eos_logit(_module, _inputs, logits):
        is_eos = torch.arange(logits.shape[-1]) == eos_token_id
        return logits + 100 * is_eos * (logits[..., 3:].argsort(-1)[..., -3:].sum(-1, keepdim=True) % 5 == 0)

    model.lm_head.register_forward_hook(add_eos_logit)


def record_batch_sizes(model):
    batch_sizes = []
    model.lm_head.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    return batch_sizes


@pytest.mark.parametrize("family", ["llama", "gpt2", "bart", "t5"])
@pytest.mark.parametrize("length_penalty", [0.0, 1.0])
def test_outputs_match_transformers(make_backbone, load_reference_model, family, length_penalty):
    backbone = make_backbone(family)
    reference_model = load_reference_model(family)
    eos_token_id = backbone.tokenizer.eos_token_id
    rng = Random(0)
    examples = []
    for index in range(12):
        example = backbone.add_special_tokens([rng.randrange(10, 40) for _ in range(1 + index % 7)], [], None)
        if example.decoder_start_ids:
            example = example._replace(decoder_start_ids=[*example.decoder_start_ids, 10 + index])
        examples.append(example)
    for model in (backbone.model, reference_model):
        force_eos_pseudorandomly(model, eos_token_id)

    expected_token_ids = []
    for example in examples:
        input_ids = torch.tensor([example.prompt_ids])
        if example.decoder_start_ids:
            inputs = {"input_ids": input_ids, "decoder_input_ids": torch.tensor([example.decoder_start_ids])}
        else:
            inputs = {"inputs_embeds": reference_model.get_input_embeddings()(input_ids)}
        output_ids = reference_model.generate(
            **inputs, max_new_tokens=16, num_beams=NUM_BEAMS, length_penalty=length_penalty, forced_eos_token_id=None
        )
        expected_token_ids.append(output_ids[0, len(example.decoder_start_ids) :].tolist())

    batch_sizes = record_batch_sizes(backbone.model)
    outputs = backbone.generate(examples, DecodingConfig(16, NUM_BEAMS, length_penalty=length_penalty), ())
    assert outputs == [text.strip() for text in backbone.tokenizer.decode(expected_token_ids)]
    assert batch_sizes[-1] < batch_sizes[0] == len(examples) * NUM_BEAMS


@pytest.mark.parametrize("family", ["bart", "opt"])
@pytest.mark.parametrize("method_name", METHODS)
def test_method_state_is_reindexed_when_examples_finish(make_adapted_model, monkeypatch, family, method_name):  # noqa: F811
    model = make_adapted_model(family, METHODS[method_name](), perturbation_std=0.1)
    force_eos_pseudorandomly(model.backbone.model, model.backbone.tokenizer.eos_token_id)
    examples = [
        replace(EXAMPLES[index % len(EXAMPLES)], source=source)
        for index, (source, _, _) in enumerate(make_task_rows(12))
    ]
    decoding = DecodingConfig(12, NUM_BEAMS)
    monkeypatch.setattr(generation, "MIN_FINISHED_COUNT", math.inf)
    expected_outputs = model.generate_from_examples(examples, decoding)

    monkeypatch.setattr(generation, "MIN_FINISHED_COUNT", 1)
    batch_sizes = record_batch_sizes(model.backbone.model)
    assert model.generate_from_examples(examples, decoding) == expected_outputs
    assert batch_sizes[-1] < batch_sizes[0]
