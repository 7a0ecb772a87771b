"""The language tokens of multilingual encoder-decoders: mBART (`de_DE`), M2M100 (`de`) and NLLB (`deu_Latn`)."""

import re
from collections.abc import Sequence
from typing import Any

from langcodes import Language

from xprops.errors import XPropsError, format_list

NLLB_CODE = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}")


def get_language_codes(tokenizer: Any) -> list[str]:
    """Return the values that a Hugging Face tokenizer accepts as `src_lang`; empty if it has no language tokens."""
    if not hasattr(tokenizer, "src_lang"):
        return []
    if hasattr(tokenizer, "lang_code_to_id"):
        return list(tokenizer.lang_code_to_id)
    return [token for token in tokenizer.get_added_vocab() if NLLB_CODE.fullmatch(token)]


def find_language_code(language: str, codes: Sequence[str], backbone_name: str) -> str:
    """Return the entry of `codes` that equals `language`, or that matches it as a two-letter code."""
    if language in codes:
        return language
    matching_codes = [code for code in codes if _shorten_code(code) == language]
    if len(matching_codes) > 1:
        raise XPropsError(
            f"Language {language!r} is ambiguous for {backbone_name}. Use one of {format_list(matching_codes)}."
        )
    if not matching_codes:
        supported_languages = sorted({_shorten_code(code) for code in codes})
        raise XPropsError(
            f"{backbone_name} has no language {language!r}; it has {format_list(supported_languages, len(codes))}."
        )
    return matching_codes[0]


def _shorten_code(code: str) -> str:
    language = code.partition("_")[0]
    if NLLB_CODE.fullmatch(code):
        return Language.get(language).prefer_macrolanguage().language or language
    return language
