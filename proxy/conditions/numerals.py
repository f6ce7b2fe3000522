"""Numbers kept in JSON strings, such as "2015" or "-9.90", compared by their characters.

PostgreSQL's `(meta->>'year')::int` reads those too, and Milvus has no casts.
"""

from decimal import Decimal

from proxy.conditions.filters import (
    MIRRORED,
    NEVER,
    Filter,
    Like,
    Operator,
    Path,
    all_of,
    any_of,
    compare,
    holds,
)

_HAIR = "0" * 20 + "1"  # after a numeral, it passes that numeral's trailing zeros and no more


def compare_numerals(path: Path, operator: Operator, bound: Decimal, fractions: bool) -> Filter:
    """Without `fractions` no numeral has a point, and the filter is shorter."""
    if not bound.is_finite():
        return within(path, "-", ":") if holds(0, operator, bound) else NEVER
    if operator in ("=", "<>"):
        sign = "-" if bound < 0 else ""
        first, beyond = _span(sign, bound.copy_abs())
        return within(path, first, beyond, negated=operator == "<>")
    return any_of(
        _magnitudes(path, "", operator, bound, fractions),
        _magnitudes(path, "-", MIRRORED[operator], bound.copy_negate(), fractions),
    )


def _magnitudes(
    path: Path, sign: str, operator: Operator, bound: Decimal, fractions: bool
) -> Filter:
    """More digits before the point make a greater number; as many, and the text decides."""
    numerals = within(path, f"{sign}0", f"{sign}:")
    if bound < 0:
        return numerals if holds(0, operator, bound) else NEVER
    first, beyond = _span(sign, bound.copy_abs())
    cut = first if operator in ("<", ">=") else beyond
    width = len(first.partition(".")[0])
    below = operator in ("<", "<=")
    every, either = (any_of, all_of) if below else (all_of, any_of)

    def reaches(length: int, points: range) -> Filter:
        """Whether the whole part has this length or more; the opposite, if looking below."""
        no_points = [Like(path, "_" * each + ".%", not below) for each in points if fractions]
        return every(Like(path, "_" * length + "%", below), *no_points)

    longer = reaches(width + 1, range(width, width + 1))
    decided = either(longer, compare(path, "<" if below else ">=", cut))
    return all_of(numerals, every(reaches(width, range(len(sign) + 1, width)), decided))


def _span(sign: str, magnitude: Decimal) -> tuple[str, str]:
    """The first of the texts that mean this number, and one beyond the last."""
    whole, _, fraction = format(magnitude, "f").partition(".")
    pointed = f"{sign}{whole}.{fraction.rstrip('0')}"
    return pointed.removesuffix("."), pointed + _HAIR


def within(path: Path, first: str, beyond: str, negated: bool = False) -> Filter:
    if negated:
        return any_of(compare(path, "<", first), compare(path, ">=", beyond))
    return all_of(compare(path, ">=", first), compare(path, "<", beyond))
