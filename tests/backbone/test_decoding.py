import math

import pytest

from xprops.backbone.decoding import DecodingConfig
from xprops.errors import XPropsError


@pytest.mark.parametrize(
    ("field_name", "value"),
    [
        ("max_tokens", 0),
        ("max_tokens", 2.5),
        ("beams", 0),
        ("beams", "2"),
        ("top_p", 0),
        ("top_p", 1.5),
        ("top_p", math.nan),
        ("temperature", 0),
        ("temperature", math.nan),
        ("temperature", math.inf),
        ("length_penalty", math.nan),
        ("no_repeat_ngram", -1),
    ],
)
def test_invalid_field_error_names_field_and_value(field_name, value):
    with pytest.raises(XPropsError, match=f"^decoding.{field_name} .* {value!r}"):
        DecodingConfig().apply_overrides({field_name: value})


def test_boundary_values_are_accepted():
    decoding = DecodingConfig(max_tokens=1, beams=2, top_p=1, length_penalty=-1.0, no_repeat_ngram=0)
    assert decoding.to_generate_kwargs(())["length_penalty"] == -1.0
