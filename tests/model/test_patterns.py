"""Python 3.11 before 3.11.5, such as Debian 12's, gets possessive quantifiers and atomic groups wrong."""

import ast
import re
from pathlib import Path

import gflow

POSSESSIVE_OR_ATOMIC = r"[\])}.\w][*+?]\+|\{[0-9,]+\}\+|\(\?>"


def uses_them(text):
    return bool(re.search(POSSESSIVE_OR_ATOMIC, re.sub(r"\[[^\]]+\]", "[x]", text)))


def test_no_pattern_in_the_source_has_them():
    assert all(map(uses_them, ("(?:a|b)*+", "[ab]++", r"\w?+", "a{1,2}+", "(?>a)")))
    found = [
        (path.name, node.value)
        for path in Path(gflow.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant)
        and uses_them(node.value.decode("latin-1") if isinstance(node.value, bytes) else str(node.value))
    ]
    assert found == []
