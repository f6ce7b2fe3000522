"""The parameters of a statement, of which the parts for Milvus use some."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from proxy.errors import NotNative
from proxy.expressions.bindings import ParameterTypes
from proxy.pgtypes import UNKNOWN, PgType, by_oid


class SharedParameters(ParameterTypes):
    def __init__(self, oids: Sequence[int]) -> None:
        super().__init__([by_oid(oid) for oid in oids])
        self._foreign = {n for n, oid in enumerate(oids, 1) if oid and not by_oid(oid)}
        self._asked: set[int] = set()

    def known(self, number: int) -> PgType | None:
        if number in self._foreign:
            raise NotNative(f"the type of parameter ${number} cannot be sent to Milvus")
        self._asked.add(number)
        return super().known(number)

    def used(self) -> dict[int, PgType]:
        types = {number: self._types[number - 1] or UNKNOWN for number in self._asked}
        return {number: kind for number, kind in types.items() if kind is not UNKNOWN}

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Planning that fails settles nothing."""
        before = list(self._types), set(self._asked)
        try:
            yield
        except Exception:
            self._types, self._asked = before
            raise
