"""The rewrite examples that are added to a training batch: a synthetic draft, and the author's sentence as target."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, islice
from math import ceil
from random import Random
from statistics import fmean

from xprops.grouping import group_by
from xprops.records import Text
from xprops.seeding import derive_seed
from xprops.sentences import split_sentences
from xprops.xprompt.forward_pass import RewriteExample
from xprops.xprompt.model import XPrompt
from xprops.xprompt.rewriting.drafts import DraftSampler, NeutralizedSentence, neutralize_sentences
from xprops.xprompt.rewriting.substitutes import Substitute, decode_vocabulary

# The word precedes the draft, so that a batch computes most of the template once.
REWRITE_TEMPLATE = "A draft, and its rewrite in the style of {word}.\nDraft: {text}\nRewrite:"
MIN_SENTENCE_WORDS = 3
MAX_SENTENCE_CHARACTERS = 200


def prepare_rewrite_training(
    model: XPrompt,
    train_texts: Iterable[Text],
    length_ratio: float,
    sentence_count: int,
    find_substitutes: Callable[[Sequence[str]], list[list[Substitute]]],
) -> RewriteObjective:
    """Neutralize sentences of the authors whose words are trainable, and record those authors in `model`.

    Args:
        model: The model in training.
        train_texts: The training split.
        length_ratio: See `RewriteObjective`.
        sentence_count: The number of sentences, over all authors.
        find_substitutes: Returns the substitutes of each sentence.
    """
    trainable_texts = (text for text in train_texts if model.authors[text.author] not in model.words.frozen_names)
    sentences_by_author = select_sentences(trainable_texts, sentence_count)
    substitute_lists = iter(find_substitutes(list(chain.from_iterable(sentences_by_author.values()))))
    neutralized_sentences = {
        author: neutralize_sentences(sentences, list(islice(substitute_lists, len(sentences))))
        for author, sentences in sentences_by_author.items()
    }
    model.rewrite_templates |= dict.fromkeys(sentences_by_author, REWRITE_TEMPLATE)
    return RewriteObjective(model, neutralized_sentences, length_ratio)


def select_sentences(texts: Iterable[Text], max_count: int) -> dict[str, list[str]]:
    """Select about `max_count` sentences with an equal count per author, independently of the order of `texts`."""
    texts_by_author = group_by(texts, lambda text: text.author)
    sentences_by_author = {}
    for author, author_texts in texts_by_author.items():
        count_per_author = ceil(max_count / len(texts_by_author))
        sentences: set[str] = set()
        for text in sorted((text.text for text in author_texts), key=derive_seed):
            if len(sentences) >= count_per_author:
                break
            sentences.update(
                sentence
                for line in text.splitlines()
                for sentence in split_sentences(line)
                if len(sentence.split()) >= MIN_SENTENCE_WORDS and len(sentence) <= MAX_SENTENCE_CHARACTERS
            )
        if sentences:
            sentences_by_author[author] = sorted(sentences, key=derive_seed)[:count_per_author]
    return sentences_by_author


class RewriteObjective:
    """Samples the rewrite examples of a training batch.

    Args:
        model: The model in training.
        sentences_by_author: The targets of the rewrite examples. Other authors get none.
        length_ratio: The expected length of a text's rewrite targets, as a multiple of its own length.
    """

    def __init__(
        self, model: XPrompt, sentences_by_author: Mapping[str, Sequence[NeutralizedSentence]], length_ratio: float
    ) -> None:
        self.model = model
        self.sentences_by_author = sentences_by_author
        self.draft_sampler = DraftSampler(decode_vocabulary(model.backbone))
        self.examples_per_character = {
            author: length_ratio / fmean(len(sentence.text) for sentence in sentences)
            for author, sentences in sentences_by_author.items()
        }

    def sample_pairs(self, text: Text, seed: int) -> list[tuple[str, str]]:
        """Return the (draft, sentence) pairs to train on with `text`. They depend on no other text of the batch."""
        rng = Random(derive_seed(seed, "rewrite", text.identity_key))
        pair_count = int(self.examples_per_character.get(text.author, 0) * len(text.text) + rng.random())
        sentences = [rng.choice(self.sentences_by_author[text.author]) for _ in range(pair_count)]
        draft_pairs = [(self.draft_sampler.sample_draft(sentence, rng), sentence.text) for sentence in sentences]
        return [(draft, target) for draft, target in draft_pairs if draft is not None]

    def sample_examples(self, texts: Sequence[Text], seed: int) -> list[RewriteExample]:
        """Return the rewrite examples of a batch, for `XPrompt.prepare_forward_pass`."""
        return [
            RewriteExample(index, self.model.render_prompt(REWRITE_TEMPLATE, text.author, text=draft), target)
            for index, text in enumerate(texts)
            for draft, target in self.sample_pairs(text, seed)
        ]
