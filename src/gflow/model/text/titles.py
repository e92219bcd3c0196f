"""A few words for what a job runs."""

import os
import re
from functools import lru_cache

_SCRIPT = re.compile(r"(?<![^\s;&|(])(?:-m +([\w.]+)|([^\s;&|='\"]+\.(?:py|sh|ipynb|jl|R)))(?![^\s;&|)])")
_SETTING = re.compile(r"\w+=")
_CHARS_SEARCHED, _MOST_CHARS = 2000, 60


@lru_cache(maxsize=256)
def program_in(command: str) -> str:
    """Its script or Python module if it names one, or else its first word."""
    text = command[:_CHARS_SEARCHED]
    if match := _SCRIPT.search(text):
        return (match[1] or os.path.basename(match[2]))[:_MOST_CHARS]
    first = next((word for word in text.split() if not _SETTING.match(word)), "")
    return os.path.basename(first.strip("'\";("))[:_MOST_CHARS]
