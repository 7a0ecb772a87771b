import pytest
import torch

from tests.helpers.tiny_models import SEQ2SEQ, make_task_rows
from xprops.backbone.decoding import DecodingConfig
from xprops.errors import XPropsError

SEQ2SEQ_FAMILIES = (*SEQ2SEQ, "mbart50", "blenderbot-small")


def make_examples(backbone, languages=(("en", "fr"), ("fr", "de"), ("de", "en"), ("en", "de"))):
    sources, targets, _ = zip(*make_task_rows(4), strict=True)
    encode = backbone.tokenizer.encode
    return list(map(backbone.add_special_tokens, encode(sources), encode(targets), languages, strict=True))


@pytest.mark.parametrize("family", SEQ2SEQ_FAMILIES)
def test_losses_match_transformers(make_backbone, load_reference_model, family):
    backbone = make_backbone(family)
    model = load_reference_model(family)
    hf_tokenizer = backbone.tokenizer.hf_tokenizer
    actual_nll = backbone(make_examples(backbone, [("en", "fr")] * 4)).nll
    for loss, (source, target, _) in zip(actual_nll, make_task_rows(4), strict=True):
        inputs = hf_tokenizer(source, text_target=target, return_tensors="pt")
        labels = inputs["labels"][0]
        token_losses = torch.nn.functional.cross_entropy(model(**inputs).logits[0], labels, reduction="none")
        # BOS and language tokens are decoder inputs, not labels.
        is_scored = [
            token_id not in hf_tokenizer.all_special_ids or token_id == hf_tokenizer.eos_token_id
            for token_id in labels.tolist()
        ]
        torch.testing.assert_close(loss, token_losses[is_scored].sum(), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("family", SEQ2SEQ_FAMILIES)
@pytest.mark.parametrize("beams", [1, 4])
def test_shared_cross_attention_generation_matches_transformers(make_backbone, load_reference_model, family, beams):
    backbone = make_backbone(family)
    model = load_reference_model(family)
    examples = make_examples(backbone)
    expected_token_ids = [
        model.generate(
            torch.tensor([example.prompt_ids]),
            decoder_input_ids=torch.tensor([example.decoder_start_ids]),
            decoder_start_token_id=example.decoder_start_ids[0],
            forced_eos_token_id=None,
            max_new_tokens=6,
            num_beams=beams,
        )[0, len(example.decoder_start_ids) :].tolist()
        for example in examples
    ]
    assert backbone.generate(examples, DecodingConfig(6, beams), ()) == [
        text.strip() for text in backbone.tokenizer.decode(expected_token_ids)
    ]


@pytest.mark.parametrize(
    ("family", "expected_prompt_tokens", "expected_decoder_start_tokens"),
    [
        ("mbart", ["▁sea", "</s>", "{source}"], ["{target}"]),
        ("mbart50", ["{source}", "▁sea", "</s>"], ["</s>", "{target}"]),
    ],
)
def test_language_tokens_are_set_per_example(
    make_backbone, family, expected_prompt_tokens, expected_decoder_start_tokens
):
    backbone = make_backbone(family)
    convert_ids_to_tokens = backbone.tokenizer.hf_tokenizer.convert_ids_to_tokens
    for language_codes in ({"source": "en_XX", "target": "de_DE"}, {"source": "de_DE", "target": "fr_XX"}):
        example = backbone.add_special_tokens(
            backbone.tokenizer.encode(["sea"])[0], [], (language_codes["source"][:2], language_codes["target"][:2])
        )
        assert convert_ids_to_tokens(example.prompt_ids) == [
            token.format(**language_codes) for token in expected_prompt_tokens
        ]
        assert convert_ids_to_tokens(example.decoder_start_ids) == [
            token.format(**language_codes) for token in expected_decoder_start_tokens
        ]
    with pytest.raises(XPropsError, match="has no language 'xx'"):
        backbone.add_special_tokens([], [], ("en", "xx"))


def test_label_smoothing_matches_torch_and_applies_only_in_training(make_backbone, load_reference_model):
    backbone = make_backbone("t5")
    model = load_reference_model("t5")
    backbone.label_smoothing = 0.2
    example = make_examples(backbone)[0]
    norm_weights = [module.decoder.final_layer_norm.weight.requires_grad_() for module in (backbone.model, model)]
    logits = model(torch.tensor([example.prompt_ids]), labels=torch.tensor([example.target_ids])).logits[0]
    smoothed_loss, unsmoothed_loss = (
        torch.nn.functional.cross_entropy(
            logits, torch.tensor(example.target_ids), reduction="sum", label_smoothing=label_smoothing
        )
        for label_smoothing in (0.2, 0)
    )
    actual_loss = backbone.train()([example]).nll[0]
    torch.testing.assert_close(actual_loss, smoothed_loss)
    torch.testing.assert_close(
        torch.autograd.grad(actual_loss, norm_weights[0]), torch.autograd.grad(smoothed_loss, norm_weights[1])
    )
    torch.testing.assert_close(backbone.eval()([example]).nll[0], unsmoothed_loss)
