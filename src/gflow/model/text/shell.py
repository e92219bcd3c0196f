"""Commands as shell text, and `{name}` placeholders in them.

A job's command is always stored as text for bash. Text that is only a list of quoted words needs no
shell, and `plain_words` gives those words back.
"""

import re
from collections.abc import Iterable, Mapping

from gflow.model.errors import TooLarge
from gflow.model.limits import MAX_COMMAND_BYTES, MAX_TEMPLATE_BYTES

_DEEPEST = 100
_PLACEHOLDER = r"\{([A-Za-z_][A-Za-z0-9_]*)\}"
_SAFE = r"[A-Za-z0-9_@%+=:,./-]"
_LITERAL = r"""([\w@%+=:,./-]+(?![\w@%+=:,./-]))|'([^']*)'|\\(.)|"((?:[^"\\$`]|\\.)*)\""""
_SHELL_CALL = r"(?:/[\w/]*/)?(?:ba|da|z)?sh +-[a-z]{0,30}c[a-z]{0,30} +"
_INNER_SHELL = rf"(?s)(?<![^\s;&|(])({_SHELL_CALL})((?:{_LITERAL})+)(?![^\s;&|)<>])"
_PIECE = rf"({_SAFE}+)|'([^']*)'|\\(['!])"


def quote(word: str) -> str:
    return word if re.fullmatch(_SAFE + "+", word) else "'" + word.replace("'", "'\\''") + "'"


def join_words(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))


def command_of(words: Iterable[str]) -> str:
    """As `join_words`, but a leading `NAME=value` sets a variable, as it did where it was typed."""
    assignments, rest = [], list(words)
    while rest and (name := re.match(r"[A-Za-z_][A-Za-z0-9_]*=", rest[0])):
        assignments.append(name[0] + quote(rest.pop(0)[name.end() :]))
    return " ".join([*assignments, *map(quote, rest)])


def plain_words(command: str) -> list[str] | None:
    """The words of `command`, or None if it uses any of the shell's syntax but quoting."""
    words: list[list[str]] = [[]]
    for match in re.finditer(_PIECE + r"|( +)|(?s:.)", command):
        if match.lastindex is None:
            return None
        if match.lastindex < 4:
            words[-1].append(match[match.lastindex])
        else:
            words.append([])
    return ["".join(pieces) for pieces in words if pieces] or None


def placeholders(template: str) -> set[str]:
    return set(re.findall(r"(?<!\$)" + _PLACEHOLDER, template))


def _check_filled(size: int) -> None:
    if size > MAX_COMMAND_BYTES:
        raise TooLarge(
            f"With its parameters filled in, the job's text has more than {MAX_COMMAND_BYTES >> 20} MiB;"
            " pass long values in a file"
        )


def fill_text(template: str, values: Mapping[str, str]) -> str:
    """Fills text that no shell will read. Braces that name no parameter stay."""
    if not values:
        return template
    return fill_texts([template], values)[0]


def fill_texts(templates: Iterable[str], values: Mapping[str, str]) -> list[str]:
    size = 0

    def value_of(slot: "re.Match[str]") -> str:
        nonlocal size
        _check_filled(size := size + len(value := values.get(slot[1], slot[0])))
        return value

    return [re.sub(_PLACEHOLDER, value_of, template) for template in templates]


def fill_command(template: str, values: Mapping[str, str]) -> str:
    """Fills shell text so that each value arrives as that exact text, whatever quoting surrounds it."""
    if not values or "{" not in template:
        return template
    if len(template) > MAX_TEMPLATE_BYTES:
        raise TooLarge(f"A command with parameters can have at most {MAX_TEMPLATE_BYTES >> 10} KiB; make it a script")
    return _Filler(template, values).filled()


_SINGLE, _DOUBLE, _ANSI, _PAREN, _BACKTICK = "'", '"', "$'", "(", "`"
_HERE_DOCUMENT = r"<<(-?)[ \t]*(['\"\\]?)([\w.-]+)['\"]?"


def _backslashed(value: str) -> str:
    return value.replace("\\", "\\\\").replace("`", "\\`").replace("$", "\\$")


class _Filler:
    """Follows bash's quoting through a command, to know how a value must be escaped where it stands."""

    def __init__(self, template: str, values: Mapping[str, str]) -> None:
        self._text, self._values = template, values
        self._at = self._size = 0
        self._out: list[str] = []
        self._open = [""]
        self._here_documents: list[tuple[str, bool, bool]] = []

    def filled(self) -> str:
        while self._at < len(self._text):
            slot = self._ahead(_PLACEHOLDER) if self._text[self._at] == "{" else None
            if slot and slot[1] in self._values:
                self._out.append(self._counted(self._escaped(self._values[slot[1]], self._would_merge(slot))))
                self._at = slot.end()
            else:
                self._step()
            if len(self._open) > _DEEPEST:
                raise TooLarge(f"The command nests quotes and brackets more than {_DEEPEST} deep; make it a script")
        return "".join(self._out)

    def _counted(self, text: str) -> str:
        self._size += len(text)
        _check_filled(self._size)
        return text

    def _ahead(self, pattern: str) -> "re.Match[str] | None":
        return re.compile(pattern).match(self._text, self._at)

    def _copy(self, count: int) -> None:
        self._out.append(self._text[self._at : self._at + count])
        self._at += count

    def _would_merge(self, slot: "re.Match[str]") -> bool:
        """Whether even a plain value would become syntax, as in `$DIR{x}`, `{x}>file` and `{a,{x}}`."""
        before, after = self._text[max(0, slot.start() - 100) : slot.start()], self._text[slot.end() :][:1]
        return bool(re.search(r"(?:\$[A-Za-z_]\w*|\{[^\s}]*)\Z", before)) or after in ("<", ">")

    def _escaped(self, value: str, apart: bool) -> str:
        inside = self._open[-1]
        if inside == _SINGLE:
            value = value.replace("'", "'\\''")
        elif inside == _ANSI:
            value = re.sub(r"[\\']", r"\\\g<0>", value)
        elif inside == _DOUBLE:
            value = '""' * apart + re.sub(r'[\\"$`]', r"\\\g<0>", value)
        else:
            value = f"'{value}'" if apart and quote(value) == value else quote(value)
        for _ in range(self._open.count(_BACKTICK)):
            _check_filled(len(value := _backslashed(value)))
        return value

    def _step(self) -> None:
        inside, char = self._open[-1], self._text[self._at]
        pair = self._text[self._at : self._at + 2]
        if char == "\\" and inside != _SINGLE:
            self._copy(2)
        elif inside and char == {_ANSI: "'", _PAREN: ")"}.get(inside, inside):
            self._open.pop()
            self._copy(1)
        elif inside in (_SINGLE, _ANSI):
            self._copy(1)
        elif pair == "${":  # a variable of the shell, even if a parameter has its name
            self._copy(2)
        elif pair == "$(" or char == "`":
            self._open.append(_BACKTICK if char == "`" else _PAREN)
            self._copy(1 if char == "`" else 2)
        elif inside == _DOUBLE:
            self._copy(1)
        else:
            self._step_unquoted(char, pair)

    def _step_unquoted(self, char: str, pair: str) -> None:
        if pair == _ANSI or char in "'\"(":
            self._open.append(pair if pair == _ANSI else char)
            self._copy(len(self._open[-1]))
        elif char == "#" and (self._at == 0 or self._text[self._at - 1] in " \t\n;&|("):
            end = self._text.find("\n", self._at)
            self._copy((len(self._text) if end < 0 else end) - self._at)
        elif char in "/bdsz" and _BACKTICK not in self._open and (inner := self._ahead(_INNER_SHELL)):
            self._fill_inner_shell(inner)
        elif self._text.startswith("<<<", self._at):
            self._copy(3)
        elif pair == "<<" and (here := self._ahead(_HERE_DOCUMENT)) and not here[3].isdigit():
            self._here_documents.append((here[3], bool(here[2]), bool(here[1])))
            self._copy(len(here[0]))
        else:
            self._copy(1)
            while char == "\n" and self._here_documents:
                self._fill_here_document(*self._here_documents.pop(0))

    def _fill_inner_shell(self, inner: "re.Match[str]") -> None:
        """The text of `bash -c` is shell text once more, unless a parameter is that whole text."""
        text = "".join(
            re.sub(r'\\([\\"$`])', r"\1", piece[4]) if piece[4] is not None else piece[piece.lastindex or 0]
            for piece in re.finditer(f"(?s){_LITERAL}", inner[2])
        )
        self._copy(len(inner[1]))
        if not re.fullmatch(_PLACEHOLDER, text):
            self._out.append(self._counted(quote(fill_command(text, self._values))))
            self._at = inner.end()

    def _fill_here_document(self, delimiter: str, literal: bool, indented: bool) -> None:
        indent = r"\t*" if indented else ""
        end = re.compile(rf"(?m)^{indent}{re.escape(delimiter)}$\n?|\Z").search(self._text, self._at)
        assert end is not None

        def value(slot: "re.Match[str]") -> str:
            if slot[1] not in self._values:
                return slot[0]
            text = self._values[slot[1]]
            return self._counted(text if literal else _backslashed(text))

        body = self._text[self._at : end.start()]
        self._out += [re.sub(r"(?<!\$)" + _PLACEHOLDER, value, body), end[0]]
        self._at = end.end()
