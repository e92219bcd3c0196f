"""The options of gflowd that overrule the configuration."""

from argparse import SUPPRESS, Namespace

from gflow.cli.parser import Parser, integer
from gflow.model.text.references import parse_indices

CONFIG_FLAGS = ("-c", "--config")
_NAMES = ("gpus", "gpu_allocation_strategy", "gpu_poll_interval_secs")


def _gpu_set(text: str) -> str:
    return text if text == "all" else ",".join(map(str, parse_indices(text)))


def add_overrides(parser: Parser, *suffixes: str) -> None:
    def add(name: str, **settings: object) -> None:
        parser.add_argument(name, default=SUPPRESS, **settings)  # type: ignore[arg-type]
        for suffix in suffixes:
            hidden = {**settings, "help": SUPPRESS, "dest": name[2:].replace("-", "_")}
            parser.add_argument(name + suffix, default=SUPPRESS, **hidden)  # type: ignore[arg-type]

    add("--gpus", type=_gpu_set, metavar="SET", help="use only these GPUs, such as 0,2 or 0-3, or all")
    add("--gpu-allocation-strategy", choices=("sequential", "random", "topology"), help="which free GPUs a job gets")
    add("--gpu-poll-interval-secs", type=integer(1), metavar="N", help="seconds between readings of the GPUs")


def given_overrides(options: Namespace) -> dict[str, str]:
    return {name: str(getattr(options, name)) for name in _NAMES if hasattr(options, name)}


def daemon_arguments(options: Namespace) -> list[str]:
    given = given_overrides(options) | ({"config": options.config} if hasattr(options, "config") else {})
    verbosity = getattr(options, "verbose", 0) - getattr(options, "quiet", 0)
    return [*(f"--{name.replace('_', '-')}={value}" for name, value in given.items()), f"--verbosity={verbosity}"]
