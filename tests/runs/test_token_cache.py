"""Training tokenizes each string once, with the same losses as without the cache."""

from collections import Counter

import pytest

from lightning_modules import prefetching
from tests.runs.test_fit import parametrize_model_type
from tests.runs.test_strategies import read_train_losses
from xprops.backbone.devices import DeviceLimit
from xprops.backbone.token_cache import TokenCache
from xprops.backbone.tokens import PlainTextTokenizer


@parametrize_model_type
def test_training_tokenizes_each_string_once_with_same_losses(run_fit, tmp_path, monkeypatch, model_type):
    original_encode_uncached = PlainTextTokenizer._encode_uncached
    encode_counts = Counter()

    def count_training_texts(tokenizer, texts, **options):
        if tokenizer._cache is not None:
            encode_counts.update((text, *options.values()) for text in texts)
        return original_encode_uncached(tokenizer, texts, **options)

    monkeypatch.setattr(PlainTextTokenizer, "_encode_uncached", count_training_texts)
    options = ["--data.max_train=8", "--trainer.limit_test_batches=0"]
    cached_losses = read_train_losses(run_fit(model_type, tmp_path / "cached", *options))
    assert max(encode_counts.values()) == 1

    encode_counts.clear()
    monkeypatch.setattr(prefetching, "MAX_TOKEN_CACHE_BYTES", DeviceLimit(0, 0))
    assert read_train_losses(run_fit(model_type, tmp_path / "uncached", *options)) == cached_losses
    assert max(encode_counts.values()) > 1


@pytest.mark.parametrize("max_bytes", [0, 1, 10_000])
def test_cached_token_ids_match_tokenizer_for_each_option(make_backbone, max_bytes):
    tokenizer = make_backbone("bart").tokenizer
    texts = ["the sea</s>", "", "warm bread", "the sea</s>"]
    expected_ids = {
        parse_special: tokenizer.encode(texts, parse_special=parse_special) for parse_special in (False, True)
    }
    assert expected_ids[False] != expected_ids[True]
    with tokenizer.use_cache(TokenCache(max_bytes)):
        for parse_special in (False, True, False, True):
            sequences = tokenizer.encode(texts, parse_special=parse_special)
            assert sequences == expected_ids[parse_special]
            sequences[0].clear()  # mutating a result must not affect the cache
