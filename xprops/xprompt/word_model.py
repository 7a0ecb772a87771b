"""Creation, lookup and renaming of a model's imaginary words."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from xprops import distributed
from xprops.backbone.causal import CausalBackbone
from xprops.base_model import PromptedModel
from xprops.errors import XPropsError, format_list
from xprops.grouping import group_by
from xprops.progress import iter_chunks_with_progress
from xprops.records import Text
from xprops.seeding import derive_seed
from xprops.xprompt import kv_prefix
from xprops.xprompt.messages import parse_word
from xprops.xprompt.nearest_tokens import find_nearest_tokens
from xprops.xprompt.prompts import WORD_NAME_PATTERN, WordReference
from xprops.xprompt.words import WordEmbeddings, make_unique_word_name


class WordModel(PromptedModel):
    """A frozen causal backbone and its authors' words. `XPrompt` adds prompts, scoring and generation.

    Attributes:
        authors: The word name of each author. A baseline has authors, but no embeddings in `words`.
        words: The word embeddings and KV prefixes.
        test_perplexities: By author, the stored scores of a word with and without its KV prefix.
        rewrite_templates: By author, the template on which the word was trained to rewrite, if it was.
    """

    backbone: CausalBackbone

    def __init__(self, backbone: CausalBackbone) -> None:
        super().__init__(backbone)
        self.authors: dict[str, str] = {}
        self.test_perplexities: dict[str, kv_prefix.WordPerplexities] = {}
        self.rewrite_templates: dict[str, str] = {}
        self.words = WordEmbeddings({}, backbone.embedding_dim)

    @torch.no_grad()
    def add_authors(
        self, authors: Sequence[str], length: int, start_word: str, *, freeze_existing: bool = True
    ) -> None:
        """Add an imaginary word for each author that is not in `self.authors`.

        Args:
            authors: The author names.
            length: The number of embeddings per word. 0 registers the authors without embeddings.
            start_word: Its mean token embedding initializes the new words.
            freeze_existing: Freeze the existing words.
        """
        embeddings = self.words.get_embeddings()
        frozen_names = set(embeddings) if freeze_existing else set()
        start_word_ids = torch.tensor(
            self.backbone.tokenizer.encode([" " + start_word])[0], device=self.backbone.device
        )
        initial_embedding = self.backbone.embed_tokens(start_word_ids).float().mean(0).expand(length, -1)
        existing_names = set(self.authors.values())
        for author in authors:
            if author not in self.authors:
                word_name = make_unique_word_name(author, existing_names)
                self.authors[author] = word_name
                existing_names.add(word_name)
                if length:
                    embeddings[word_name] = initial_embedding
        if not freeze_existing:
            self.test_perplexities = {}
            self.rewrite_templates = {}
        self.set_word_embeddings(embeddings, self.words.get_prefixes(), frozen_names)

    def add_kv_prefixes(self, texts: Iterable[Text], length: int, seed: int, distillation_tokens: int = 0) -> None:
        """Add a `compute_initial_prefix` result to each trainable, unprefixed word of an author of `texts`."""
        self.backbone.require_feature("kv_prefixes")
        prefixes = self.words.get_prefixes()
        texts_by_author = group_by(texts, lambda text: text.author)
        description = "Distilling KV prefixes" if distillation_tokens and distributed.get_rank() == 0 else None
        for ((author, author_texts),) in iter_chunks_with_progress(list(texts_by_author.items()), 1, description):
            word_name = self.authors[author]
            if word_name not in prefixes and word_name not in self.words.frozen_names:
                text_strings = [text.text for text in author_texts]
                prefixes[word_name] = kv_prefix.compute_initial_prefix(
                    self.backbone, text_strings, length, derive_seed(seed, author), distillation_tokens
                )
        self.set_word_embeddings(self.words.get_embeddings(), prefixes, self.words.frozen_names)

    def set_word_embeddings(
        self, embeddings: Mapping[str, Tensor], prefixes: Mapping[str, Tensor], frozen_names: Collection[str] = ()
    ) -> None:
        self.words = WordEmbeddings(embeddings, self.backbone.embedding_dim, frozen_names, prefixes)
        self.words.to(self.backbone.device)

    def rename_word(self, old_name: str, new_name: str) -> None:
        self.words.get_row_range(old_name)  # raises for an unknown word
        if new_name in self.words.row_ranges:
            raise XPropsError(f"The word <{new_name}> already exists. Use another name.")
        if not re.fullmatch(WORD_NAME_PATTERN, new_name):
            raise XPropsError(f"<{new_name}> is not a valid word name. Use letters, digits, _, . and -.")
        self.authors = {author: new_name if name == old_name else name for author, name in self.authors.items()}
        embeddings = self.words.get_embeddings()
        prefixes = self.words.get_prefixes()
        self.set_word_embeddings(
            {new_name if name == old_name else name: embeddings[name] for name in embeddings},
            {new_name if name == old_name else name: prefixes[name] for name in prefixes},
        )

    def find_word(self, word: str) -> tuple[WordReference, str]:
        """Parse a word's name or a blend, and return it with the author of its first word."""
        word_reference = parse_word(word)
        first_word_name = word_reference.weights[0][0]
        author = next((author for author, word_name in self.authors.items() if word_name == first_word_name), None)
        if author is None:
            raise XPropsError(f"word={word!r} is not a known word; the words are {format_list(self.authors.values())}.")
        return word_reference, author

    def nearest(self, name: str, count: int = 10) -> list[tuple[str, float]]:
        """Find the vocabulary tokens whose mean-centered embeddings are most similar to a word's.

        Args:
            name: The word. The embeddings of a multi-token word are averaged.
            count: The number of tokens to return.

        Returns:
            (token text, cosine similarity) tuples in descending order, without special tokens.
        """
        return find_nearest_tokens(self.backbone, [self.words[name.strip("<>")]], count)[0]
