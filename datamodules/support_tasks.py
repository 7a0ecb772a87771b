"""Training on three support tasks, for zero-shot or few-shot summarization (PROPS, section 4.5)."""

from collections import Counter
from dataclasses import replace
from typing import Any, Literal

from datamodules import topic_cnndm, xsum
from datamodules.corpus import Corpus
from datamodules.readers.mentions import find_closest_sentence, find_shared_mentions
from datamodules.readers.paraphrases import read_paraphrases
from datamodules.readers.sources import PathArgument, normalize_path
from datamodules.splitting import Splitter, remove_leaks
from datamodules.task import TaskDataModule
from xprops.errors import XPropsError
from xprops.records import Example
from xprops.seeding import derive_seed

# Each detailed target instruction reuses a phrase of every support task. The experiment measures this overlap's effect.
_SUMMARY_STEPS = (
    "find the people, places and organisations that matter, pick out the most important information, "
    "and say it again in different words"
)
INSTRUCTIONS = {
    "simple": {
        "extract": "extractive summarization",
        "paraphrase": "abstractive paraphrase",
        "understand": "entity answering",
        "xsum": xsum.INSTRUCTION,
        "topic_cnndm": topic_cnndm.INSTRUCTION,
    },
    "detailed": {
        "extract": "Read the article, pick out the most important information, and copy its sentence as a summary.",
        "paraphrase": "Read the sentence, and say it again in different words with the same meaning.",
        "understand": "Read the article, find the people, places and organisations that matter, and list them.",
        "xsum": f"Read the article, {_SUMMARY_STEPS} as a summary.",
        "topic_cnndm": f"Read the article, {_SUMMARY_STEPS} as a summary of the topic.",
    },
}


class SupportTasksDataModule(TaskDataModule):
    cacheable = True

    def __init__(
        self,
        path: PathArgument | None = None,
        target: Literal["xsum", "topic_cnndm"] = "xsum",
        paraphrases: PathArgument = "nyu-mll/glue",
        instructions: Literal["simple", "detailed"] = "simple",
        shots: int = 0,
        urls: PathArgument | None = None,
        validation_share: float = 0.05,
        test_share: float = 0.05,
        encoding: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Three support tasks, and the target task that they compose.

        Args:
            path: The target task's corpus, in any layout that its DataModule reads. By default its hub data set.
            target: The summarization task to test on.
            paraphrases: MRPC, as a hub data set, its directory, or a table with sentence1, sentence2 and label columns.
            instructions: Which wording of the instructions to use.
            shots: With 0, train and validate on the support tasks; otherwise on the target task, with this many
                training examples. The test set is the same either way.
            urls: Path or URL of XSum's list of article URLs, which determine the article types.
            validation_share: Fraction for validation, of a corpus that has no such split.
            test_share: Fraction of articles for testing, if the corpus has no such split.
            encoding: Text encoding of the files. By default it is detected.
        """
        super().__init__(**kwargs)
        if shots < 0:
            raise XPropsError(
                f"--data.shots must be >= 0, got {shots}. Pass an example count, or 0 for the support tasks."
            )
        self.path = normalize_path(path)
        self.paraphrases = normalize_path(paraphrases, "paraphrases")
        self.instructions = INSTRUCTIONS[instructions]
        self.shots = shots
        self.encoding = encoding
        self.splitter = Splitter(validation_share, 0, self.split_seed)
        target_kwargs: dict[str, Any] = {"path": path} if path else {}
        target_kwargs.update(
            validation_share=validation_share, test_share=test_share, encoding=encoding, split_seed=self.split_seed
        )
        self.target = (
            xsum.XSumDataModule(urls=urls, **target_kwargs)
            if target == "xsum"
            else topic_cnndm.TopicCnnDmDataModule(**target_kwargs)
        )

    def read(self) -> Corpus[Example]:
        corpus = self._build_few_shot_corpus() if self.shots else self._build_zero_shot_corpus()
        splits = {
            split: [self._add_instruction(example) for example in examples] for split, examples in corpus.splits.items()
        }
        return replace(corpus, splits=splits)

    def _build_zero_shot_corpus(self) -> Corpus[Example]:
        sentence_pairs, dropped_counts = read_paraphrases(self.paraphrases, self.encoding)
        # Only the target task is tested, so MRPC's test pairs can be used for validation.
        paraphrase_corpus = self.splitter.split(
            ("validation" if split == "test" else split, Example(sentence, paraphrase, task="paraphrase"))
            for split, sentence, paraphrase in sentence_pairs
        )
        paraphrase_corpus = remove_leaks(
            paraphrase_corpus, lambda example: (example.source.casefold(), example.target.casefold())
        )

        corpus = self.target.read()
        for split in ("train", "validation"):
            corpus.splits[split] = [
                *map(self._build_support_example, corpus.splits[split]),
                *paraphrase_corpus.splits[split],
            ]
        corpus.dropped += dropped_counts + paraphrase_corpus.dropped
        return corpus

    def _build_few_shot_corpus(self) -> Corpus[Example]:
        corpus = self.target.read()
        train_examples = sorted(corpus.splits["train"], key=lambda example: self._derive_seed("shots", example))
        if len(train_examples) < self.shots:
            raise XPropsError(
                f"The target task has only {len(train_examples):,} training examples. Lower --data.shots={self.shots}."
            )
        corpus.splits["train"] = train_examples[: self.shots]
        corpus.dropped += Counter({"beyond the shots": len(train_examples) - self.shots})
        return corpus

    def _build_support_example(self, example: Example) -> Example:
        """Convert a summarization example to the task "understand" or "extract", with equal probability."""
        if self._derive_seed("task", example) % 2:
            mentions = find_shared_mentions(example.source, example.target)
            if mentions:
                return replace(example, task="understand", target=", ".join(mentions))
        return replace(example, task="extract", target=find_closest_sentence(example.source, example.target))

    def _add_instruction(self, example: Example) -> Example:
        return replace(example, conditions={**example.conditions, "instruction": self.instructions[example.task]})

    def _derive_seed(self, salt: str, example: Example) -> int:
        return derive_seed(self.split_seed, salt, example.source, example.target)
