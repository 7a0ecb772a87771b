"""The inference cases, through the functions that xprops's commands call."""

from itertools import count
from pathlib import Path

import xprops
from benchmarks.worker import IterationTimer, Job
from benchmarks.workloads import load_xprompt_model
from datamodules.caching.keyword_files import KeywordFile
from datamodules.keyword_stage import get_or_extract_keywords
from xprops.xprompt.keywords import KeywordConfig


def run_keywords(job: Job, timer: IterationTimer) -> None:
    backbone = load_xprompt_model(job, job.device).backbone
    texts = job.workload["texts"]
    iteration_indices = count()

    def extract_keywords() -> list[str]:
        keyword_file = KeywordFile(Path(job.directory, f"{next(iteration_indices)}.jsonl"))  # new, so nothing is cached
        keyword_by_text = get_or_extract_keywords(texts, backbone, KeywordConfig(), keyword_file)
        return [keyword_by_text[text] or "" for text in texts]

    timer.run_iterations(extract_keywords)


def run_k_shot(job: Job, timer: IterationTimer) -> None:
    model = load_xprompt_model(job, job.device)
    prompts = []
    texts = []
    for author, author_texts in job.workload["texts_by_author"].items():
        prompts += [(job.workload["shots_by_author"][author],)] * len(author_texts)
        texts += author_texts
    timer.run_iterations(lambda: model.score_texts(prompts, texts).nll.tolist())


def run_xprompt_generate(job: Job, timer: IterationTimer) -> None:
    model = xprops.load(f"{job.directory}/export", device=job.device)
    timer.run_iterations(lambda: model.generate(job.workload["prompt_strings"]))


def run_beam_search(job: Job, timer: IterationTimer) -> None:
    model = xprops.load(f"{job.directory}/export", device=job.device)
    if job.is_verification:
        # The baseline has no prefix.
        model.method.forward = lambda *_: None  # type: ignore[union-attr]
    timer.run_iterations(lambda: model.generate(job.workload["texts"]))
