"""The negative prompts of classifier-free guidance."""

from collections.abc import Mapping, Sequence

from xprops.backbone.decoding import DecodingConfig
from xprops.grouping import group_by
from xprops.xprompt.prompts import Prompt, WordReference
from xprops.xprompt.templates import render_template
from xprops.xprompt.words import WordEmbeddings

NEUTRAL_AUTHOR = "someone"


def build_negative_prompts(
    prompts: Sequence[Prompt], decoding: DecodingConfig, words: WordEmbeddings, training_template: str
) -> dict[int, Prompt]:
    """Remove from each prompt the part that `decoding.guidance_target` names.

    Args:
        prompts: The prompts of a batch.
        decoding: The batch's config.
        words: The model's words.
        training_template: Content guidance replaces a prompt with this template, around the prompt's first word.

    Returns:
        The negative prompt of each prompt that has a word, by index into `prompts`. It is empty without guidance.
    """
    if decoding.guidance_scale == 1:
        return {}
    first_words = {index: _find_first_word(prompt) for index, prompt in enumerate(prompts)}
    word_by_index = {index: word for index, word in first_words.items() if word}
    if decoding.guidance_target == "content":
        return {
            index: render_template(training_template, word=word, author=word.weights[0][0], examples="")
            for index, word in word_by_index.items()
        }
    return _replace_words_with_mean({index: prompts[index] for index in word_by_index}, words)


def _find_first_word(prompt: Prompt) -> WordReference | None:
    return next((element for element in prompt if isinstance(element, WordReference)), None)


def _replace_words_with_mean(prompts: Mapping[int, Prompt], words: WordEmbeddings) -> dict[int, Prompt]:
    """Replace each word with the mean of all words of its shape, or with NEUTRAL_AUTHOR if its shape is unique."""

    def get_shape(name: str) -> tuple[int, int]:
        return len(words.get_row_range(name)), len(words.prefix_ranges.get(name, ()))

    replacement_by_shape: dict[tuple[int, int], str | WordReference] = {
        shape: WordReference(tuple((name, 1 / len(names)) for name in names)) if len(names) > 1 else NEUTRAL_AUTHOR
        for shape, names in group_by(words.row_ranges, get_shape).items()
    }
    return {
        index: tuple(
            replacement_by_shape[get_shape(element.weights[0][0])] if isinstance(element, WordReference) else element
            for element in prompt
        )
        for index, prompt in prompts.items()
    }
