"""Construction of each text's prompt, for training and for each evaluation variant."""

from collections.abc import Iterable
from dataclasses import dataclass
from random import Random

from xprops.grouping import group_by
from xprops.records import Text
from xprops.seeding import derive_seed
from xprops.xprompt.model import XPrompt
from xprops.xprompt.prompts import Prompt
from xprops.xprompt.retrieval import ExampleRetriever
from xprops.xprompt.templates import render_template


@dataclass
class PromptBuilder:
    """Context-augmented learning (X-Prompt, section 2.2), and the prompts of Table 6.

    Args:
        model: Provides the words and the evaluation templates.
        training_templates: The templates that training samples from.
        keyword_probability: The probability that a training prompt includes its keyword.
        few_shot_examples: The value of the `{examples}` field, by author.
        retriever: If set, it fills `{examples}` in every prompt that has a keyword.
    """

    model: XPrompt
    training_templates: list[str]
    keyword_probability: float
    few_shot_examples: dict[str, str]
    retriever: ExampleRetriever | None = None

    def build_training_prompt(self, text: Text, seed: int) -> Prompt:
        rng = Random(derive_seed(seed, text.identity_key))
        template = rng.choice(self.training_templates)
        keyword = text.keyword if rng.random() < self.keyword_probability else None
        return self.render_prompt(template, text.author, keyword)

    def build_id_prompt(self, text: Text, author: str) -> Prompt:
        """Render a training template without a keyword. The template does not depend on `author`."""
        return self.render_prompt(
            self.training_templates[derive_seed(text.text) % len(self.training_templates)], author, None
        )

    def build_ood_prompt(self, text: Text, author: str, split: str) -> Prompt:
        templates = self.model.templates
        return self.render_prompt(
            templates.validation if split == "validation" else templates.test, author, text.keyword
        )

    def build_control_prompt(self, keyword: str | None) -> Prompt:
        return render_template(self.model.templates.no_prompt, keyword=keyword)

    def render_prompt(self, template: str, author: str, keyword: str | None) -> Prompt:
        examples = self.few_shot_examples.get(author)
        if self.retriever and keyword:
            examples = self.retriever.retrieve_examples(author, keyword)
        return self.model.render_prompt(template, author, keyword=keyword, examples=examples)


def sample_few_shot_examples(train_texts: Iterable[Text], shots: int, seed: int) -> dict[str, str]:
    """Sample `shots` training texts for each author, and join them with one text per line."""
    if not shots:
        return {}
    examples_by_author = {}
    for author, author_texts in group_by(train_texts, lambda text: text.author).items():
        shuffled_texts = sorted(author_texts, key=lambda text: derive_seed(seed, text.text))
        examples_by_author[author] = "".join(f"{text.text}\n" for text in shuffled_texts[:shots])
    return examples_by_author


def sample_distractor_authors(text: Text, authors: list[str], distractor_count: int) -> list[str]:
    """Sample up to `distractor_count` other authors, with a seed that depends only on `text`."""
    sampled_authors = Random(derive_seed(text.identity_key)).sample(authors, min(distractor_count + 1, len(authors)))
    return [author for author in sampled_authors if author != text.author][:distractor_count]
