"""Scripts that complete a program's words in a shell."""

import argparse

import shtab

SHELLS: list[str] = shtab.SUPPORTED_SHELLS

_FILES = ("FILE", "PATH", "CSV")


def script(parser: argparse.ArgumentParser, shell: str) -> str:
    """Changes the parser, which is good for nothing else afterwards."""
    if "COMMAND" in (parser.usage or "") and not parser._get_positional_actions():  # it splits off the rest itself
        parser.add_argument("command", nargs=argparse.REMAINDER, metavar="FILE", help="the command or script")
    _mark(parser, shell)
    text: str = shtab.complete(parser, shell)
    # As shtab writes it, the zsh script works through eval and fpath, but not through source.
    return text.replace("$zsh_eval_context[-1] == eval ]]", "$zsh_eval_context[-1] == (eval|file) ]]") + "\n"


def _mark(parser: argparse.ArgumentParser, shell: str) -> None:
    for action in parser._actions:
        if action.metavar in _FILES:
            vars(action)["complete"] = shtab.FILE
        elif shell == "zsh" and not (action.option_strings or action.choices):
            vars(action)["complete"] = {"zsh": "( )"}  # with no action here, zsh would not offer options either
        for command in action.choices.values() if isinstance(action.choices, dict) else ():
            _mark(command, shell)
