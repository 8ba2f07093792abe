"""How a parameter is declared, and all that follows from its declaration."""

import dataclasses
import difflib
import functools
import math
import sys
import textwrap
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, TypeVar, dataclass_transform

import numpy as np

from stagewise.params.limits import MAX_ROWS, require_within
from stagewise.params.other_libraries import answer_name, answer_value

Class = TypeVar("Class", bound=type)


@dataclasses.dataclass(frozen=True)
class Kind:
    """One kind of value that a parameter accepts."""

    description: str
    accepts: Callable[[Any], bool]
    words: tuple[str, ...] = ()
    limit: int | None = None
    """For whole numbers: a bound too far out to be worth a place in the description."""


def integer(least: int, limit: int | None = MAX_ROWS) -> Kind:
    """Accept whole numbers from `least` up."""
    return Kind(
        f"an integer >= {least}", lambda value: _is(value, Integral) and value >= least, limit=limit
    )


def number(*, allow_zero: bool, most: float = math.inf) -> Kind:
    """Accept finite numbers from or above zero."""
    bounds = (">= 0" if allow_zero else "> 0") + ("" if most == math.inf else f" and <= {most}")

    def accepts(value: Any) -> bool:
        # Unlike `math.isfinite`, this takes integers that are too large for a float.
        finite = _is(value, Real) and abs(value) < math.inf and int(value) <= sys.float_info.max
        return finite and 0 <= value <= most and (allow_zero or value > 0)

    return Kind(f"a number {bounds}", accepts)


def words(*options: str) -> Kind:
    """Accept some strings."""
    description = ", ".join(f'"{option}"' for option in options)
    return Kind(description, lambda value: isinstance(value, str) and value in options, options)


def between(least: float, most: float) -> Kind:
    """Accept numbers strictly between two bounds."""
    return Kind(
        f"a number between {least} and {most}",
        lambda value: _is(value, Real) and least < value < most,
    )


def _is(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


AUTO = words("auto")
NONE = Kind("None", lambda value: value is None)
FLAG = Kind("True, False", lambda value: isinstance(value, Integral | np.bool_) and int(value) >= 0)
FRACTION = Kind(
    "a float in (0, 1]",
    lambda value: isinstance(value, float | np.floating) and bool(0 < value <= 1),
)


@dataclasses.dataclass(frozen=True)
class Parameter:
    """A declared parameter."""

    name: str
    default: Any
    help: str
    kinds: tuple[Kind, ...]

    @property
    def accepted(self) -> str:
        """The values it takes, in words."""
        return " or ".join(kind.description for kind in self.kinds)

    def check(self, value: Any, is_limited: bool) -> None:
        """Raise an error that says what would be right, unless the value is."""
        for kind in self.kinds:
            if kind.accepts(value):
                if is_limited and kind.limit is not None:
                    require_within(value, kind.limit, self.name + " is {}")
                return
        options = [word for kind in self.kinds for word in kind.words]
        hint = answer_value(self.name, value) or suggest(value, options)
        raise ValueError(f"{self.name} must be {self.accepted}, not {value!r}.{hint}")


def param(default: Any, help: str, *kinds: Kind) -> Any:  # noqa: A002
    """Declare a parameter, as a field of a class that has `@declares_parameters`."""
    return dataclasses.field(default=default, metadata={"help": help, "kinds": kinds})


@functools.cache
def parameters_of(owner: type) -> dict[str, Parameter]:
    """Return a class's parameters by name."""
    # A user's subclass may add plain fields, which are its own to check.
    fields = [field for field in dataclasses.fields(owner) if "kinds" in field.metadata]
    return {field.name: Parameter(field.name, field.default, **field.metadata) for field in fields}


def check_parameters(instance: Any, is_limited: bool = True) -> None:
    """Raise an error for the first of an object's parameters that has a wrong value.

    Limits bind only a new fit. A model that exists can be saved and loaded whatever it asked for.
    """
    owner: type = type(instance)
    for parameter in parameters_of(owner).values():
        if (value := getattr(instance, parameter.name)) is not parameter.default:
            parameter.check(value, is_limited)


def suggest(given: Any, options: Iterable[str]) -> str:
    """Return a sentence that names the option nearest to a misspelt word, if one is near."""
    spelt = {option.lower(): option for option in options}
    nearest = difflib.get_close_matches(str(given).lower(), spelt, n=1, cutoff=0.5)
    return f" Did you mean {spelt[nearest[0]]!r}?" if nearest and isinstance(given, str) else ""


def require_known(owner: type, values: Mapping[str, Any], error: type[Exception]) -> None:
    """Raise `error`, with a line for each of the `values` that is not a class's parameter."""
    known = parameters_of(owner)
    problems = [
        f"{owner.__name__} has no parameter {name!r}."
        + (answer_name(name, value) or suggest(name, known))
        for name, value in values.items()
        if name not in known
    ]
    if problems:
        raise error("\n".join(problems))


def borrows_parameters(*lenders: type) -> Callable[[Class], Class]:
    """Have a class that is about to declare its parameters take those of other classes too."""

    def borrow(owner: Class) -> Class:
        for lender in filter(dataclasses.is_dataclass, lenders):
            for parameter in parameters_of(lender).values():
                owner.__annotations__[parameter.name] = Any
                setattr(
                    owner,
                    parameter.name,
                    param(parameter.default, parameter.help, *parameter.kinds),
                )
        return owner

    return borrow


@dataclass_transform(kw_only_default=True, eq_default=False)
def declares_parameters(owner: Class) -> Class:
    """Give a class a keyword-only constructor for its parameters, and document them."""
    declared: Any = dataclasses.dataclass(kw_only=True, eq=False, repr=False)(owner)
    construct = declared.__init__

    @functools.wraps(construct)
    def construct_checked(self: Any, **values: Any) -> None:
        require_known(owner, values, TypeError)
        construct(self, **values)

    entries = [
        f"{parameter.name} : {parameter.accepted}, default={parameter.default!r}\n"
        + textwrap.indent(textwrap.fill(parameter.help, 84), "    ")
        for parameter in parameters_of(owner).values()
    ]
    section = textwrap.indent("Parameters\n----------\n" + "\n".join(entries), "    ")
    declared.__init__, declared.__doc__ = construct_checked, f"{owner.__doc__}\n\n{section}\n"
    return owner
