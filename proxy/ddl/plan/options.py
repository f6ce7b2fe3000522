"""The WITH (...) of a definition, whose values are all text."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from proxy import pgtypes as pg
from proxy.errors import SqlError
from proxy.expressions.bindings import NO_BINDINGS, ParameterTypes
from proxy.expressions.options import OptionType, evaluate_options, invalid_option, plan_options
from sqlparse_ext.expressions import Cast, TypeName
from sqlparse_ext.statements import Option


def read_options(options: Iterable[Option], known: Mapping[str, OptionType]) -> dict[str, Any]:
    typed = []
    for option in options:
        wanted = known[option.name.text].type if option.name.text in known else pg.TEXT
        position = option.name.position
        cast = Cast(option.value, TypeName(wanted.name, (), False, position), position)
        typed.append(replace(option, value=cast))
    try:
        return evaluate_options(plan_options(typed, known, {}, ParameterTypes()), NO_BINDINGS)
    except SqlError as error:
        raise invalid_option(error.message, error.position or 0, error.hint) from None
