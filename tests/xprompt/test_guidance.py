from dataclasses import replace

import pytest
import torch

from commands.main import main
from xprops.backbone.decoding import FORMAT_1_FIELDS, DecodingConfig, merge_decoding_configs
from xprops.backbone.guidance import GuidedSampler, compute_top_p_mask
from xprops.backbone.tokens import TokenizedExample
from xprops.errors import XPropsError
from xprops.records import Text
from xprops.xprompt.negative_prompts import build_negative_prompts
from xprops.xprompt.prompts import parse_prompt

PROMPT = "The style of <sailor> is clear:"
MIXED_PROMPTS = [PROMPT, "No word here:", "A longer text about the sea, by <baker>:", "<sailor:0.8+baker:0.2>"]


def compute_sorted_top_p_mask(probs, top_p):
    sorted_probs, sorted_indices = probs.sort(-1, descending=True)
    return torch.zeros_like(probs, dtype=torch.bool).scatter(
        -1, sorted_indices, sorted_probs.cumsum(-1) - sorted_probs < top_p
    )


def generate_reference_text(model, reference_model, prompts, guidance_scale, max_tokens):
    """Decode greedily with guidance, using one uncached forward pass per prompt and step.

    Args:
        prompts: The prompt and its negative prompt.
    """
    examples, word_embeddings = model.tokenize_examples([parse_prompt(prompt) for prompt in prompts], ["x", "x"])
    blank_mask, newline_mask = model.backbone.line_token_masks
    eos_token_id = model.backbone.tokenizer.eos_token_id
    token_ids = []
    for step in range(max_tokens):
        log_probs = []
        for example in examples:
            inputs_embeds = model.backbone.embed_tokens(torch.tensor([example.prompt_ids + token_ids]), word_embeddings)
            logits = reference_model(inputs_embeds=inputs_embeds).logits[0, -1].detach()
            if step == 0:
                logits[blank_mask] = logits[eos_token_id] = -torch.inf
            log_probs.append(logits.log_softmax(-1))
        guided_log_probs = log_probs[0] + (guidance_scale - 1) * (log_probs[0] - log_probs[1])
        token_ids.append(
            int(guided_log_probs.where(compute_sorted_top_p_mask(log_probs[0].exp(), 0.9), -torch.inf).argmax())
        )
        if token_ids[-1] == eos_token_id or newline_mask[token_ids[-1]]:
            break
    return model.backbone.tokenizer.decode([token_ids])[0].partition("\n")[0].strip()


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize(
    ("authors", "negative_word"), [(["Sailor", "Baker", "Poet"], "<sailor+baker+poet>"), (["Sailor"], "someone")]
)
@pytest.mark.parametrize("context", ["", "The sea is calm and the bread is warm. " * 6])
def test_guided_generation_matches_reference(
    make_xprompt_model, load_reference_model, family, authors, negative_word, context
):
    model = make_xprompt_model(family, authors)
    prompts = [context + PROMPT, context + "A text by <sailor>:"]
    expected = [
        generate_reference_text(
            model, load_reference_model(family), [prompt, prompt.replace("<sailor>", negative_word)], 30, 8
        )
        for prompt in prompts
    ]
    assert model.generate(prompts, top_p=None, guidance_scale=30) == expected
    assert model.generate(prompts, top_p=None) != expected


@pytest.mark.parametrize("authors", [["Sailor", "Baker"], ["Sailor"]])
def test_guidance_with_kv_prefixes_matches_unguided_logits(make_xprompt_model, authors):
    model = make_xprompt_model("llama", authors)
    model.add_kv_prefixes([Text(author, "the sea and the ship") for author in authors], 5, 0)
    model.words.prefix_table.data.normal_(generator=torch.Generator().manual_seed(0))
    step_logits = []
    lm_head = model.backbone.model.get_output_embeddings()
    lm_head.register_forward_hook(lambda _, inputs, output: step_logits.append(output[:, -1].clone()))
    negative_prompt = PROMPT.replace("<sailor>", "<sailor+baker>" if len(authors) > 1 else "someone")
    for prompt, guidance_scale in ((PROMPT, 3), (PROMPT, 1), (negative_prompt, 1)):
        model.generate(prompt, max_tokens=1, guidance_scale=guidance_scale)
    torch.testing.assert_close(step_logits[0], torch.cat(step_logits[1:]), atol=1e-4, rtol=1e-4)


def test_content_guidance_matches_reference_with_training_template_as_negative(
    make_xprompt_model, load_reference_model
):
    model = make_xprompt_model("llama")
    prompts = ["A text about the sea, by <baker>:", "The style of <baker> is clear in the following text:"]
    expected = generate_reference_text(model, load_reference_model("llama"), prompts, 30, 8)
    assert model.generate(prompts[0], top_p=None, guidance_scale=30, guidance_target="content") == expected
    assert model.generate(prompts[0], top_p=None, guidance_scale=30) != expected


def test_unknown_guidance_target_is_rejected():
    with pytest.raises(XPropsError, match=r"decoding.guidance_target must be .* got 'topic'"):
        DecodingConfig(guidance_target="topic")


def test_samples_follow_guided_distribution_within_top_p():
    probs = torch.tensor([0.5, 0.3, 0.15, 0.05])
    negative_probs = torch.tensor([0.7, 0.1, 0.199, 0.001])
    sample_count = 2000
    sampler = GuidedSampler(DecodingConfig(top_p=0.9, guidance_scale=2), range(sample_count), 0)
    scores = torch.stack([probs, negative_probs]).log().repeat_interleave(sample_count, 0)
    token_ids, negative_token_ids = (
        sampler(torch.zeros(2 * sample_count, 0, dtype=torch.long), scores).argmax(-1).chunk(2)
    )
    unnormalized_probs = torch.tensor([0.5**2 / 0.7, 0.3**2 / 0.1, 0.15**2 / 0.199, 0])
    torch.testing.assert_close(
        token_ids.bincount(minlength=4) / sample_count, unnormalized_probs / unnormalized_probs.sum(), atol=0.03, rtol=0
    )
    assert token_ids.max() == 2
    assert torch.equal(token_ids, negative_token_ids)


@pytest.mark.parametrize("top_p", [0.01, 0.5, 0.9])
def test_top_p_mask_matches_full_sort(top_p):
    logits = torch.randn(4, 6000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    probs = (logits * torch.tensor([[0.1], [2], [5], [20]])).softmax(-1)
    assert torch.equal(compute_top_p_mask(probs, top_p), compute_sorted_top_p_mask(probs, top_p))


def test_guided_sample_is_independent_of_batch_composition(make_xprompt_model):
    model = make_xprompt_model()
    prompts = [parse_prompt(prompt) for prompt in MIXED_PROMPTS]
    decoding = replace(model.decoding, guidance_scale=5)
    configs = [decoding, decoding, replace(decoding, max_tokens=3), replace(decoding, repetition_penalty=2, top_p=None)]
    expected = [
        model.generate_from_prompts([prompt], [seed], config)[0]
        for seed, (prompt, config) in enumerate(zip(prompts, configs, strict=True))
    ]
    assert model.generate_from_prompts(prompts, range(4), merge_decoding_configs(configs)) == expected


def test_prompt_without_word_is_unaffected(make_xprompt_model):
    model = make_xprompt_model()
    assert model.generate(MIXED_PROMPTS, seed=0, guidance_scale=9)[1] == model.generate(MIXED_PROMPTS, seed=0)[1]


def test_each_step_is_one_forward_pass_and_finished_pairs_are_removed_from_batch(make_xprompt_model):
    model = make_xprompt_model()
    _, newline_mask = model.backbone.line_token_masks
    newline_mask[::4] = True
    batch_sizes = []
    lm_head = model.backbone.model.get_output_embeddings()
    lm_head.register_forward_hook(lambda _, inputs, output: batch_sizes.append(len(output)))
    prompts = [parse_prompt(PROMPT)] * 16
    decoding = replace(model.decoding, guidance_scale=3)
    outputs = model.generate_from_prompts(prompts, range(16), decoding)
    assert len(batch_sizes) <= decoding.max_tokens
    assert batch_sizes[0] == 32
    assert batch_sizes[-1] < 24
    assert outputs == [model.generate_from_prompts(prompts[:1], [seed], decoding)[0] for seed in range(16)]


def test_concatenated_stream_matches_guided_generation(make_xprompt_model):
    model = make_xprompt_model()
    text_chunks = list(model.stream_text(PROMPT, seed=1, guidance_scale=5))
    assert len(text_chunks) > 1
    assert "".join(text_chunks) == model.generate(PROMPT, seed=1, guidance_scale=5)


def test_negative_word_averages_only_words_of_equal_length(make_xprompt_model):
    model = make_xprompt_model()
    model.add_authors(["Poet"], 2, "John")
    prompts = [parse_prompt("<baker> and <poet>"), ("text",)]
    assert build_negative_prompts(prompts, DecodingConfig(guidance_scale=2), model.words, "{word}") == {
        0: (*parse_prompt("<sailor+baker> and "), "someone", "")
    }


def test_beam_override_disables_stored_guidance_and_overriding_both_is_rejected():
    assert DecodingConfig(guidance_scale=2).apply_overrides({"beams": 3}) == DecodingConfig(beams=3)
    with pytest.raises(XPropsError, match="guidance_scale=2 cannot be combined with beams=3"):
        DecodingConfig().apply_overrides({"beams": 3, "guidance_scale": 2})


@pytest.mark.parametrize("scale", [0.5, float("nan"), float("inf"), None])
def test_invalid_scale_is_rejected(scale):
    with pytest.raises(XPropsError, match="guidance_scale must be at least 1"):
        DecodingConfig(guidance_scale=scale)


@pytest.mark.parametrize("family", ["gpt2", "bart"])
def test_generation_without_negative_prompts_rejects_guidance(make_backbone, family):
    with pytest.raises(XPropsError, match="X-Prompt words only"):
        make_backbone(family).generate([TokenizedExample([5, 6], [])], DecodingConfig(guidance_scale=2), [])


def test_export_is_format_2_only_with_guidance(make_xprompt_model):
    model = make_xprompt_model()
    manifest = model.build_manifest()
    assert (manifest["format"], tuple(manifest["settings"]["decoding"])) == (1, FORMAT_1_FIELDS)
    model.decoding = replace(model.decoding, guidance_scale=2)
    manifest = model.build_manifest()
    assert (manifest["format"], manifest["settings"]["decoding"]["guidance_scale"]) == (2, 2)


def test_generate_command_overrides_stored_scale(make_xprompt_model, tmp_path, capsys):
    model = make_xprompt_model()
    model.decoding = replace(model.decoding, guidance_scale=2)
    model.save(tmp_path)
    for option_name, value in (("beams", 2), ("guidance_scale", 9)):
        main(["generate", str(tmp_path), PROMPT, "--seed=0", f"--{option_name}={value}"])
        assert capsys.readouterr().out.splitlines()[-1] == model.generate(PROMPT, seed=0, **{option_name: value})
