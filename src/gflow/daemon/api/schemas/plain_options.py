"""The plain options of `model/options.py`, which requests and replies carry exactly as a `Spec` holds them."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from msgspec import NODEFAULT, UNSET, Meta, Struct, UnsetType, defstruct

from gflow.daemon.api.schemas import wire
from gflow.model.job import Spec
from gflow.model.options import PLAIN, Option

_Form = TypeVar("_Form", bound=Struct)
_Field = tuple[str, Any, Any]

_SPEC_NAMES = {option.field: option.spec or "" for option in PLAIN}


def _type_of(option: Option) -> Any:
    kind: Any = bool if option.kind.is_switch else wire.Name
    if option.kind.is_list:
        return Annotated[tuple[wire.Name, ...], Meta(max_length=1000)]
    if bounds := option.kind.bounds:
        kind = Annotated[int, Meta(ge=bounds[0], le=bounds[1])]
    return kind | None if option.default is None else kind


def _adding(fields: list[_Field]) -> Callable[[type[_Form]], type[_Form]]:
    def decorate(form: type[_Form]) -> type[_Form]:
        made: Any = defstruct(form.__name__, fields, bases=(form,), module=form.__module__, kw_only=True)
        made.__doc__ = form.__doc__
        return made  # type: ignore[no-any-return]

    return decorate


# Class decorators that give a form a field for each plain option.
in_request = _adding([(option.field, _type_of(option), option.default) for option in PLAIN])
in_patch = _adding([(o.field, _type_of(o) | UnsetType | None, UNSET) for o in PLAIN if o.can_update])
in_reply = _adding([(option.field, _type_of(option), NODEFAULT) for option in PLAIN])


def to_spec(value_of: Callable[[str], Any]) -> dict[str, Any]:
    """The arguments for a `Spec`, from a request's or a patch's fields. Null or empty text means the default."""
    found = ((option, value_of(option.field)) for option in PLAIN)
    return {o.spec or "": o.default if value in (None, "") else value for o, value in found if value is not UNSET}


def from_spec(spec: Spec) -> dict[str, Any]:
    return {field: getattr(spec, name) for field, name in _SPEC_NAMES.items()}
