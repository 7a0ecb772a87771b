"""Sample generations for each imaginary word, during and after training."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from lightning import Callback, LightningModule, Trainer

from callbacks.artifacts import log_table
from xprops.protocols import XPromptModuleProtocol
from xprops.seeding import derive_seed
from xprops.terminal import escape_control_characters
from xprops.xprompt.prompts import Prompt


class SampleGenerations(Callback):
    def __init__(self, topics: Sequence[str] = ("the weather",), max_words: int = 20, max_tokens: int = 512) -> None:
        """Writes each word's samples to samples.jsonl after each validation, and prints them after testing.

        Args:
            topics: The topics of the samples. Each fills {keyword} in the test template. In a corpus of replies, the
                first len(topics) distinct prompts of the validation split replace them.
            max_words: The maximum number of imaginary words to sample from.
            max_tokens: The maximum length of a sample, since generating a complete document would delay training.
        """
        self.topics = topics
        self.max_words = max_words
        self.max_tokens = max_tokens

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            log_table(trainer, "samples", self._generate_samples(cast(XPromptModuleProtocol, pl_module)))

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = cast(XPromptModuleProtocol, pl_module)
        samples = self._generate_samples(module)
        if not module.has_trainable_parameters:  # no validation has run, so no samples are logged yet
            log_table(trainer, "samples", samples)
        if trainer.is_global_zero:
            for sample in samples:
                print(escape_control_characters(f"<{sample['word']}> on {sample['topic']}: {sample['text']}"))

    def _generate_samples(self, module: XPromptModuleProtocol) -> list[dict[str, str]]:
        model = module.prompted_model
        prompt_builder = module.prompt_builder
        decoding = replace(model.decoding, max_tokens=min(model.decoding.token_limit, self.max_tokens))
        messages = list(dict.fromkeys(text.prompt for text in module.datamodule.splits["validation"] if text.prompt))

        def build_prompt(author: str, topic: str) -> Prompt:
            if not messages:
                return prompt_builder.render_prompt(model.templates.test, author, topic)
            instruction = prompt_builder.render_prompt(model.templates.train[0], author, None)
            return model.prompt_tokenizer.append_instruction((topic,), instruction)

        def generate_texts(requests: Sequence[tuple[str, str]]) -> list[str]:
            prompts = [build_prompt(author, topic) for author, topic in requests]
            return model.generate_from_prompts(prompts, [derive_seed(request) for request in requests], decoding)

        topics = messages[: len(self.topics)] or self.topics
        requests = [(author, topic) for topic in topics for author in module.authors[: self.max_words]]
        texts = module.map_inference(generate_texts, requests)
        return [
            {"word": model.authors[author], "topic": topic, "text": text}
            for (author, topic), text in zip(requests, texts, strict=True)
        ]
