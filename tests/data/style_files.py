"""Helpers for the tests of the style readers."""

import json
import re
import shlex

import pytest

from datamodules.readers.texts import read_texts
from xprops.errors import XPropsError


def write_files(directory, contents):
    for relative_path, content in contents.items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(content, str | bytes):
            content = json.dumps(content, indent=1)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def read_authors_and_texts(path, **options):
    texts, dropped_counts = read_texts(str(path), **options)
    return [(text.author, text.text) for text in texts], dropped_counts


def read_content(directory, file_name, content, **options):
    return read_authors_and_texts(write_files(directory, {file_name: content}) / file_name, **options)


def get_suggested_options(function, *args):
    """Call `function(*args)`, and return one kwargs dict per `--data.NAME=VALUE` in its `XPropsError` message."""
    with pytest.raises(XPropsError) as error:
        function(*args)
    option_matches = re.findall(r"--data\.(\w+)=('[^']*'|\w+)", str(error.value))
    return [
        {option_name: int(value) if value.isdigit() else shlex.split(value)[0]} for option_name, value in option_matches
    ]
