"""The record types that DataModules pass to models."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Text:
    """A text by one author.

    Args:
        author: The author's name.
        text: The text. It has line breaks only in a multiline corpus.
        keyword: The keyword that the frozen backbone extracted from the text.
        prompt: The message that the text replies to.
        is_continued: Whether the text is a non-final chunk of a document, and so must not end in EOS.
        document_id: For a chunk, the hash of the document that it was split from.
    """

    author: str
    text: str
    keyword: str | None = None
    prompt: str | None = None
    is_continued: bool = False
    document_id: int | None = None

    @property
    def group(self) -> str:
        return self.author

    @property
    def identity_key(self) -> str:
        """A string that identifies the record in hashes and derived seeds."""
        key = f"{self.author}\0{self.text}"
        if self.prompt is not None:
            key += f"\0{self.prompt}"
        return f"{key}\1" if self.is_continued else key

    @property
    def output_fields(self) -> dict[str, object]:
        fields: dict[str, object] = {"author": self.author, "text": self.text}
        if self.prompt is not None:
            fields["replies_to"] = self.prompt
        if self.is_continued:
            fields["is_continued"] = True
        return fields


@dataclass(frozen=True, slots=True)
class RewritePair:
    """A source text and its human-written rewrites in the target style."""

    source: str
    references: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Example:
    """A source text, its target, and the conditions of the transformation.

    Args:
        source: The input text.
        target: The expected output.
        conditions: Text by name, the instruction first, such as {"instruction": "summarise", "type": "sports"}.
        task: The task's name, which groups sampling and metrics.
        languages: The two-letter codes of source and target, for backbones with language tokens.
        extra_references: Other correct outputs. Text metrics include them; the loss uses only `target`.
    """

    source: str
    target: str
    conditions: Mapping[str, str] = field(default_factory=dict)
    task: str = "default"
    languages: tuple[str, str] | None = None
    extra_references: tuple[str, ...] = ()

    @property
    def references(self) -> tuple[str, ...]:
        return (self.target, *self.extra_references)

    @property
    def group(self) -> str:
        return self.task

    @property
    def identity_key(self) -> str:
        references = "\1".join(self.references)
        return f"{self.task}\0{self.source}\0{references}\0" + "\0".join(self.conditions.values())

    @property
    def output_fields(self) -> dict[str, object]:
        fields: dict[str, object] = {
            "task": self.task,
            "conditions": dict(self.conditions),
            "source": self.source,
            "target": self.target,
        }
        if self.extra_references:
            fields["references"] = list(self.references)
        return fields

    @property
    def with_conditions(self) -> str:
        """The source with the conditions prepended, so that truncation does not remove them."""
        conditions = ", ".join(text for text in self.conditions.values() if text and text != self.source)
        return f"{conditions}: {self.source}" if conditions else self.source
