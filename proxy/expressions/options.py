"""WITH (name = value, ...): which options exist where, and the values they take."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from proxy.errors import SqlError, State, suggest
from proxy.expressions.bindings import NO_BINDINGS, Bindings, ParameterTypes, Value
from proxy.expressions.coercion import INTEGERS, NUMBERS, STRINGS
from proxy.expressions.typed import plan_value
from proxy.pgtypes import BOOL, FLOAT8, INT4, TEXT, VECTOR, PgType, array_of, cast
from sqlparse_ext.expressions import Cast, Constant, ConstantKind, TypeName
from sqlparse_ext.statements import Option

_FLOATS = array_of(FLOAT8)
_INT32_MAX = 2**31 - 1


@dataclass(frozen=True, slots=True)
class OptionType:
    """The values that an option takes."""

    description: str
    type: PgType  # of a parameter that stands for it
    accepted: tuple[PgType, ...]
    holds: Callable[[Any], bool] = lambda _: True


def integer(low: int, high: int = _INT32_MAX) -> OptionType:
    span = f"of at least {low}" if high == _INT32_MAX else f"from {low} to {high}"
    return OptionType(f"an integer {span}", INT4, INTEGERS, lambda value: low <= value <= high)


def number(span: str, holds: Callable[[float], bool]) -> OptionType:
    return OptionType(f"a {span}", FLOAT8, NUMBERS, lambda x: math.isfinite(x) and holds(x))


def choice(*words: str) -> OptionType:
    listed = ", ".join(f"'{each}'" for each in words)
    return OptionType(f"one of {listed}", TEXT, STRINGS, lambda word: word.lower() in words)


STRING = OptionType("a string", TEXT, STRINGS)
BOOLEAN = OptionType("true or false", BOOL, (BOOL,))
ANY_NUMBER = number("finite number", lambda _: True)
WEIGHTS = OptionType(
    "a list of numbers from 0 to 1, such as '[0.7, 0.3]'",
    _FLOATS,
    (*STRINGS, VECTOR, *map(array_of, NUMBERS)),
    lambda weights: all(each is not None and 0 <= each <= 1 for each in weights),
)


@dataclass(frozen=True, slots=True)
class PlannedOption:
    name: str
    position: int
    option_type: OptionType
    value: Value

    def evaluate(self, bindings: Bindings) -> Any:
        value, source = self.value.evaluate(bindings), self.value.type
        if value is not None and source not in INTEGERS:  # an integer stays one
            if self.option_type is WEIGHTS and source in STRINGS:
                value = value.replace("[", "{").replace("]", "}")
            try:
                value = cast(value, source, self.option_type.type, bindings.style)
            except SqlError:
                raise self.invalid() from None
        if value is None or not self.option_type.holds(value):
            raise self.invalid()
        return value

    def invalid(self) -> SqlError:
        return invalid_option(
            f'option "{self.name}" must be {self.option_type.description}', self.value.position
        )


Options = Mapping[str, PlannedOption]


def plan_options(
    options: Iterable[Option],
    known: Mapping[str, OptionType],
    misplaced: Mapping[str, str],
    parameters: ParameterTypes,
) -> Options:
    """Check a list of options. `misplaced` has a hint for each name that belongs in another."""
    planned: dict[str, PlannedOption] = {}
    for option in options:
        name, position = option.name.text, option.name.position
        if name in planned:
            raise invalid_option(f'option "{name}" is given more than once', position)
        if name in misplaced:
            raise invalid_option(f'option "{name}" is not allowed here', position, misplaced[name])
        if name not in known:
            hint = suggest(name, known) or f"The options here are: {', '.join(known)}."
            raise invalid_option(f'unknown option "{name}"', position, hint)
        planned[name] = _plan_option(option, known[name], parameters)
    return planned


def evaluate_options(options: Options, bindings: Bindings) -> dict[str, Any]:
    return {name: option.evaluate(bindings) for name, option in options.items()}


def option_values(options: Options) -> list[Value]:
    return [option.value for option in options.values()]


def invalid_option(message: str, position: int, hint: str | None = None) -> SqlError:
    return SqlError(State.INVALID_PARAMETER_VALUE, message, position=position, hint=hint)


def _plan_option(
    option: Option, option_type: OptionType, parameters: ParameterTypes
) -> PlannedOption:
    written = option.value
    wanted = option_type.type
    if isinstance(written, Constant) and written.kind in (ConstantKind.STRING, ConstantKind.LIST):
        # Read as text, so that '4' does not pass for a number and 0.7 is not cut to a float4.
        written, wanted = Constant(ConstantKind.STRING, written.text, written.position), TEXT
    value = plan_value(written, parameters, wanted)
    planned = PlannedOption(option.name.text, option.name.position, option_type, value)
    if value.type not in option_type.accepted:
        raise planned.invalid()
    return planned


def read_options(options: Iterable[Option], known: Mapping[str, OptionType]) -> dict[str, Any]:
    """The options of a definition, where the parser gives every value as text."""
    typed = []
    for option in options:
        wanted = known[option.name.text].type if option.name.text in known else TEXT
        position = option.name.position
        cast = Cast(option.value, TypeName(wanted.name, (), False, position), position)
        typed.append(replace(option, value=cast))
    try:
        return evaluate_options(plan_options(typed, known, {}, ParameterTypes()), NO_BINDINGS)
    except SqlError as error:
        raise invalid_option(error.message, error.position or 0, error.hint) from None
