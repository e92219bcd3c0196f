"""Finding metrics in a job's output, as programs really print them, and in its lines of JSON."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from math import isfinite
from typing import Literal

from msgspec import Struct

from gflow.model.results import Curve
from gflow.model.text.logs import without_escapes
from gflow.model.text.metrics import MAX_METRIC_CHARS, MAX_METRICS

_Unit = Literal["step", "epoch", "bar", "count"]
_Places = dict[_Unit, float]
"""How far a line says that the job has come, in each unit that it gives. The best comes first."""

# A repeat must take its whole run, as in \d+(?!\d), so that a long one costs no more than its length.
_NUMBER = r"[-+]?(?:(?:\d+(?!\d)(?:\.\d*(?!\d))?|\.\d+(?!\d))(?:e[-+]?\d+(?!\d))?|nan|inf(?:inity)?)"
_WITH_THOUSANDS = r"-?[1-9]\d{0,2}(?:,\d{3}){1,5}\.\d{1,20}"
_NOT_WHOLE = r"(?![-+]?\d+(?!\d)(?![.e]))"  # so that "loss 3 times" has no value
_NOT_A_BAR = r"(?!%\|)"  # as in "Epoch:  30%|███"
_WRAPPER = r"""(?:(?:tensor|array|np\.float\d+(?!\d))\(\[?|["'\[])?"""
_SEPARATOR = rf"""(?:["']?\]?\s*(?!\s)[=:│]\s*(?!\s){_WRAPPER}|[ \t]+(?![ \t]){_NOT_WHOLE})"""
_VALUE = rf"{_SEPARATOR}({_WITH_THOUSANDS}|{_NUMBER})(?:/(\d+(?!\d)))?(?!\w|\.\d){_NOT_A_BAR}"
_START = r"(?<![\w/.@-])"
_OTHER_MEASURE = "".join(
    rf"(?<!\b{word} )" for word in ("val", "valid", "validation", "test", "eval", "dev", "best", "training's")
)
_BETWEEN_WORDS = "(?:[_/ .-]|'s )"  # LightGBM prints "valid_1's auc"
_BEFORE_COUNT = r"""["']?\s*(?!\s)[=:#]?\s*(?!\s)["'\[]?\s*(?!\s)"""
_COUNT = rf"""{_BEFORE_COUNT}(\d{{1,15}}(?!\d)(?:,\d{{3}}){{0,4}}(?:\.\d{{1,15}})?){_NOT_A_BAR}"""
_STEP = re.compile(rf"{_START}(?<!per )(?:global[_ ]step|step|iter|iteration){_COUNT}")
_EPOCH = re.compile(rf"{_START}(?<!per )epoch{_COUNT}")
_HEADING = re.compile(r"\b(train|training|val|valid|validation|test|eval)(?: set)?(?::|\]| \|)")
_BOOSTING_ROUND = re.compile(r"\[(\d{1,15})\]\t")
_BAR = re.compile(
    r"(?:^|[|━╸╺])\s*(?!\s)(\d{1,15})/(?:(\d{1,15})|\?)(?!\S)"  # tqdm's, Keras's and rich's
    r"|\[\s*(?!\s)(\d{1,15})/(\d{1,15}) \("  # PyTorch's examples
    r"|(?<!\S)(\d{1,15})[a-z]{1,10} \[\d\d:"  # tqdm's without a total
)
_TQDM_TIMES = re.compile(r" \[\d+(?!\d):\d\d")
_ANY_NAME = re.compile(rf"""{_START}([a-z][\w/.@-]{{0,40}})["']?\s*[=:│]\s*{_WRAPPER}{_NUMBER}(?!\w)""", re.I)
_LINE_CHARS = 20_000


class Series(Struct, omit_defaults=True):
    curve: Curve
    unit: _Unit
    """What its steps count, as its first line had it."""
    is_from_file: bool = False
    place: float = 0
    base: float = 0
    """What is added to `place`, for counts that begin again at each epoch."""
    may_rewind: bool = False
    is_doubtful: bool = False
    """Its lines are headed as a validation's or a test's, so they count only while there are no others."""


class Progress(Struct, omit_defaults=True):
    """All that has been read of a job's output. It is stored, so add fields only with defaults."""

    run: int
    offsets: list[int]
    """In its log, its error log and its lines of JSON."""
    series: dict[str, Series] = {}
    epoch: float | None = None
    """As last announced, perhaps on a line of its own."""
    counts_epochs_from_zero: bool = False
    bad_lines: int = 0

    @property
    def curves(self) -> dict[str, Curve]:
        return {name: series.curve for name, series in self.series.items()}

    def begin_run(self, run: int, offsets: list[int]) -> None:
        self.run, self.offsets, self.epoch = run, offsets, None
        for series in self.series.values():
            series.may_rewind = series.base == 0

    def add(
        self,
        name: str,
        value: float,
        places: _Places,
        is_from_file: bool,
        is_postfix: bool = False,
        is_doubtful: bool = False,
    ) -> None:
        """Of several sources for one name, only the most trusted counts."""
        series, trust = self.series.get(name), (is_from_file, not is_doubtful)
        if series is None or trust > (series.is_from_file, not series.is_doubtful):
            if series is None and len(self.series) >= MAX_METRICS:
                return
            series = self.series[name] = Series(
                Curve((0, value)), next(iter(places), "count"), is_from_file, is_doubtful=is_doubtful
            )
        if trust != (series.is_from_file, not series.is_doubtful):
            return
        curve, step_before = series.curve, series.base + series.place
        is_shown_again = curve.count > 0 and not series.may_rewind and repr(value) == repr(curve.last[1])  # nan too
        step = _step(series, places.get(series.unit))
        if is_shown_again and is_postfix:
            # tqdm shows a value until the next is set, so it is known to belong to a step only once that step is over.
            is_within_epoch = series.unit == "epoch" and step_before % 1 > 0
            if curve.last[0] < step_before < step and not is_within_epoch:
                curve.add(step_before, value)
        elif not (is_shown_again and "bar" in places and step == curve.last[0]):
            curve.add(step, value)


def _step(series: Series, place: float | None) -> float:
    curve = series.curve
    if series.unit == "count":
        return curve.count + 1
    if place is None:
        return curve.last[0]
    if series.may_rewind:
        curve.rewind(place)
    elif place < series.place and series.unit == "epoch":
        place = series.place
    elif place < series.place:
        series.base += series.place
    series.place, series.may_rewind = place, False
    return series.base + place


@lru_cache(maxsize=256)
def _patterns(names: tuple[str, ...]) -> tuple[re.Pattern[str], list[tuple[str, str, re.Pattern[str]]]]:
    """What a line must have to be worth a look; and for each name its last word and its pattern."""
    found = []
    for name in names:
        words = re.split(r"[_/ .-]+", name.lower().strip("_/ .-")) or [name]
        spelt = _BETWEEN_WORDS.join(map(re.escape, words))
        found.append((name, words[-1], re.compile(f"{_START}{_OTHER_MEASURE}{spelt}{_VALUE}")))
    return re.compile("|".join(map(re.escape, {"epoch", *(word for _, word, _ in found)}))), found


def read_text(progress: Progress, data: bytes, names: Sequence[str]) -> None:
    """Takes whole lines. Each state of a progress bar counts as one."""
    is_of_interest, patterns = _patterns(tuple(names))
    text = without_escapes(data.replace(b"\b", b"\r")).lower().replace("\r", "\n")
    for whole in filter(is_of_interest.search, text.split("\n")):
        line = whole[:_LINE_CHARS]
        if "epoch" in line and (epoch := _EPOCH.search(line)):
            progress.epoch = float(epoch[1].replace(",", ""))
            progress.counts_epochs_from_zero |= epoch[1] == "0"
        places, is_postfix = None, False
        for name, word, pattern in patterns:
            if word in line and (match := _plainest(pattern, line)):
                if places is None:
                    places = _places(progress, line)
                    is_postfix = "bar" in places and _TQDM_TIMES.search(line) is not None
                value = float(match[1].replace(",", "")) / (float(match[2] or 1) or 1)  # as in "Accuracy: 9871/10000"
                headings = _HEADING.findall(line, 0, match.start())
                is_doubtful = bool(headings) and not headings[-1].startswith("train")
                progress.add(name, value, places, False, is_postfix, is_doubtful)


def _plainest(pattern: re.Pattern[str], line: str) -> re.Match[str] | None:
    """In `aux loss: 3 loss: 1`, the one that has no other word before it."""
    first = None
    for match in pattern.finditer(line):
        if not line[max(0, match.start() - 2) : match.start()].removesuffix(" ")[-1:].isalpha():
            return match
        first = first or match
    return first


def _places(progress: Progress, line: str) -> _Places:
    places: _Places = {}
    if ("step" in line or "iter" in line) and (step := _STEP.search(line)):
        places["step"] = float(step[1].replace(",", ""))
    bar = _BAR.search(line) if "/" in line else None
    done, total, *_ = (*map(int, filter(None, bar.groups() if bar else ())), 0, 0)
    if boosting_round := _BOOSTING_ROUND.match(line):
        places["epoch"] = int(boosting_round[1])
    elif (epoch := progress.epoch) is not None and (total or not bar):  # an epoch of unknown length may be the only one
        is_within = total and epoch.is_integer() and "'epoch'" not in line
        places["epoch"] = (
            round(epoch - (not progress.counts_epochs_from_zero) + done / total, 6) if is_within else epoch
        )
    if bar:
        places["bar"] = done
    return places


def read_json_lines(progress: Progress, data: bytes) -> None:
    for line in filter(bytes.strip, data.splitlines()):
        try:
            numbers = dict(_numbers(json.loads(line).items()))
        except (ValueError, AttributeError, RecursionError):
            progress.bad_lines += 1
            continue
        places: _Places = {}
        for unit in ("step", "epoch"):
            if isfinite(place := numbers.pop(unit, float("nan"))):
                places[unit] = place
        for name, value in numbers.items():
            progress.add(name, value, places, is_from_file=True)


def _numbers(pairs: Iterable[tuple[str, object]]) -> Iterable[tuple[str, float]]:
    for name, value in pairs:
        if 0 < len(name) <= MAX_METRIC_CHARS and name.isprintable() and type(value) in (int, float, str):
            with suppress(ValueError, OverflowError):
                yield name, float(value)  # type: ignore[arg-type]


def names_in(data: bytes) -> list[str]:
    """Whatever is followed by a number, the latest first."""
    return list(dict.fromkeys(match[1] for match in reversed(list(_ANY_NAME.finditer(without_escapes(data))))))
