"""The parameters of each job of a sweep."""

from collections.abc import Collection, Iterable, Sequence
from itertools import product
from math import prod

from gflow.cli.gbatch.values import parse_param
from gflow.model.errors import Invalid, TooLarge
from gflow.model.limits import MAX_JOBS_PER_SUBMISSION


def combinations(params: Sequence[str], param_file: str | None, placeholders: Collection[str]) -> list[dict[str, str]]:
    """One dict for each job. The file's rows vary slowest and the last `--param` fastest.

    With no parameters at all, that is one empty dict.
    """
    axes = _parse_axes(params)
    rows: list[dict[str, str]] = [{}]
    if param_file is not None:
        from gflow.cli.gbatch.param_file import read_param_file

        rows = read_param_file(param_file, set(placeholders) - axes.keys())
    _refuse_case_twins([*rows[0], *axes])
    sizes = [size for size in (len(rows), *map(len, axes.values())) if size > 1]
    if prod(sizes) > MAX_JOBS_PER_SUBMISSION:
        raise TooLarge(
            f"the parameters make {' x '.join(map(str, sizes))} jobs, and a submission holds at most "
            f"{MAX_JOBS_PER_SUBMISSION:,}; use fewer values or split the sweep"
        )
    pairs = [[(name, value) for value in values] for name, values in axes.items()]
    return [row | dict(choice) for row in rows for choice in product(*pairs)]


def _parse_axes(params: Sequence[str]) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for spec in params:
        name, values = parse_param(spec)
        if name in axes:
            raise Invalid(f"--param {name} is given twice; list all its values in one, as in {name}=a,b")
        if "\0" in spec:
            raise Invalid(f"--param {name} holds a NUL character, which no program can be given; remove it")
        axes[name] = values
    return axes


def _refuse_case_twins(names: Iterable[str]) -> None:
    spellings: dict[str, str] = {}
    for name in names:
        first = spellings.setdefault(name.upper(), name)
        if first != name:
            raise Invalid(
                f"the parameters {first} and {name} differ only in letter case, "
                f"so both would be GFLOW_PARAM_{name.upper()}; rename one"
            )
