"""Escaping of CSV cells against spreadsheet formula injection."""

import re

# Where the list separator is a semicolon, a spreadsheet also starts a cell after each semicolon and line break.
FORMULA_START_PATTERN = re.compile(r"(^|[;\r\n])(?=[\s\"]*[=+\-@])")


def escape_formula(cell: str) -> str:
    """Insert an apostrophe wherever a spreadsheet would start to evaluate `cell` as a formula."""
    return FORMULA_START_PATTERN.sub(r"\1'", cell)
