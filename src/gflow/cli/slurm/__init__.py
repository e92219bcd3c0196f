"""Look-alikes of Slurm's commands: a translation onto the one job model. `gflow slurm install` writes them."""

from collections.abc import Sequence


def main(words: Sequence[str] | None = None) -> int:
    from gflow.cli.slurm import install  # which the look-alikes themselves do not need

    return install.main(words)
