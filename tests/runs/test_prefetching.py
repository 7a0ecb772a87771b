"""A background thread prepares the next training batch, without changing any result."""

import copy
import string
import threading
from itertools import pairwise

import pytest
import torch
import transformers

from datamodules.sampler import MicroBatchLoader
from lightning_modules.base import PromptModule
from lightning_modules.prefetching import BatchPrefetcher
from tests.runs.test_micro_batches import MODULE_CLASSES
from xprops.backbone.tokens import PlainTextTokenizer
from xprops.batch import MicroBatch

CPU = torch.device("cpu")
CASES = {
    "kv_prefix_and_rewriting": ("xprompt", None, ["--model.kv_prefix_length=4", "--model.rewrite_share=1"]),
    "author_lora": ("xprompt", None, ["--config=configs/method/author_lora.yaml"]),
    "dropout": ("props", "bart", ["--config=configs/method/fft.yaml", "--trainer.accumulate_grad_batches=2"]),
    "props": ("props", "mbart", []),
}


def make_linked_batches(*record_lists):
    batches = [MicroBatch(records, [], 1.0, seed) for seed, records in enumerate(record_lists)]
    for batch, next_batch in pairwise(batches):
        batch.next_batch = next_batch
    return batches


def is_main_thread():
    return threading.current_thread() is threading.main_thread()


@pytest.fixture(scope="module")
def tokenizer(make_backbone):
    return make_backbone("bart").tokenizer


@pytest.mark.parametrize("case", CASES)
def test_losses_and_gradients_match_run_without_prefetching(run_fit, tmp_path, monkeypatch, case):
    model_type, family, options = CASES[case]
    options = [*options, "--trainer.max_steps=4", "--trainer.val_check_interval=2", "--trainer.limit_test_batches=0"]
    original_prepare = MODULE_CLASSES[model_type].prepare_forward_pass

    def record_run(name):
        step_results = []
        main_thread_flags = []

        def record_thread(pl_module, records, seed):
            main_thread_flags.append(is_main_thread())
            return original_prepare(pl_module, records, seed)

        def record_step(pl_module, optimizer):
            parameters = pl_module.prompted_model.get_trainable_parameters().values()
            step_results.append(copy.deepcopy([pl_module.step_loss, *(parameter.grad for parameter in parameters)]))

        monkeypatch.setattr(MODULE_CLASSES[model_type], "prepare_forward_pass", record_thread)
        monkeypatch.setattr(PromptModule, "on_before_optimizer_step", record_step)
        run_fit(model_type, tmp_path / name, *options, "--trainer.callbacks=[]", family=family)
        return step_results, main_thread_flags

    actual, main_thread_flags = record_run("prefetched")
    assert len(actual) == 4
    assert main_thread_flags[0]
    assert not any(main_thread_flags[1:])

    monkeypatch.setattr(MicroBatchLoader, "__iter__", MicroBatchLoader._iter_unlinked_batches)
    expected, main_thread_flags = record_run("sequential")
    assert all(main_thread_flags)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_background_exception_is_raised_for_its_own_batch(tokenizer):
    prefetcher = BatchPrefetcher(lambda records, seed: int(records[0]), tokenizer, CPU)
    valid_batch, invalid_batch = make_linked_batches(["1"], ["invalid"])
    with prefetcher.prepare_batch(valid_batch, 1) as results:
        assert results == [1]
    with pytest.raises(ValueError, match="invalid"), prefetcher.prepare_batch(invalid_batch, 1):
        pass


def test_batch_is_prepared_again_if_micro_batch_count_or_records_change(tokenizer):
    prefetcher = BatchPrefetcher(lambda records, seed: "".join(records), tokenizer, CPU)
    batches = make_linked_batches([], list("abc"), list("de"))
    with prefetcher.prepare_batch(batches[0], 1) as results:
        assert results == []
    with prefetcher.prepare_batch(batches[1], 2) as results:
        assert results == ["ab", "c"]
    batches[2].records.pop()
    with prefetcher.prepare_batch(batches[2], 2) as results:
        assert results == ["d"]


def test_thread_overlaps_step_and_is_joined_after_exception(tokenizer):
    barrier = threading.Barrier(2, timeout=60)
    background_threads = []

    def wait_for_step(records, seed):
        background_threads.append(threading.current_thread())
        barrier.wait()

    def run_interrupted_step():
        with prefetcher.prepare_batch(make_linked_batches([], ["text"])[0], 1):
            barrier.wait()
            raise KeyboardInterrupt

    prefetcher = BatchPrefetcher(wait_for_step, tokenizer, CPU)
    with pytest.raises(KeyboardInterrupt):
        run_interrupted_step()
    assert [thread.is_alive() for thread in background_threads] == [False]


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5", "mbart", "mbart50", "python", "wordpiece"])
def test_background_thread_has_separate_equivalent_tokenizer(make_backbone, family):
    backbone = make_backbone(family)
    languages = [("de", "en") if backbone.language_codes else None]

    def encode_records(records, seed):
        return backbone.tokenizer.hf_tokenizer, backbone.encode_pairs(records, ["warm bread"], languages, 100)

    prefetcher = BatchPrefetcher(encode_records, backbone.tokenizer, CPU)
    empty_batch, batch = make_linked_batches([], ["the sea</s>"])
    with prefetcher.prepare_batch(empty_batch, 1):
        main_hf_tokenizer = backbone.tokenizer.hf_tokenizer
    with prefetcher.prepare_batch(batch, 1) as ((background_hf_tokenizer, actual),):
        assert background_hf_tokenizer is not main_hf_tokenizer
    assert (main_hf_tokenizer, actual) == encode_records(batch.records, 0)
    assert actual == make_backbone(family).encode_pairs(batch.records, ["warm bread"], languages, 100)


def test_tokenizer_copy_has_exact_unigram_scores():
    scores = torch.linspace(-9, -2, 26).tolist()
    vocab = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *zip(string.ascii_lowercase, scores, strict=True)]
    tokenizer = PlainTextTokenizer(transformers.T5Tokenizer(vocab=vocab, extra_ids=0))
    assert tokenizer.copy_hf_tokenizer().backend_tokenizer.to_str() == tokenizer.backend.to_str()
