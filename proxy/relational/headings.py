"""The names of the columns that a FROM item has, as far as the statement shows them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from proxy.search.outputs import MAX_COLUMNS
from sqlparse_ext.expressions import Star
from sqlparse_ext.outline import Block, Item
from sqlparse_ext.statements import Target


@dataclass(frozen=True)
class Heading:
    names: tuple[str | None, ...] = ()  # None where PostgreSQL makes one up
    is_open: bool = True  # more may follow

    @cached_property
    def known(self) -> frozenset[str]:
        return frozenset(filter(None, self.names))

    @cached_property
    def folded(self) -> frozenset[str]:
        return frozenset(each.lower() for each in self.known)

    @cached_property
    def is_certain(self) -> bool:
        return not self.is_open and None not in self.names


class Headings:
    def __init__(
        self, tables: Mapping[Item, tuple[str, ...]], name_of: Callable[[Target], str | None]
    ) -> None:
        self._tables, self._name_of = tables, name_of
        self._items: dict[Item, Heading] = {}
        self._blocks: dict[Block, Heading] = {}

    def __getitem__(self, item: Item) -> Heading:
        if item not in self._items:
            own, aliases = self._before_aliases(item), item.column_aliases
            self._items[item] = Heading((*aliases, *own.names[len(aliases) :]), own.is_open)
        return self._items[item]

    def unaliased(self, item: Item, name: str) -> str | None:
        """What a column was called before the item's column list. None if that is unsure."""
        if not (aliases := item.column_aliases):
            return name
        own = self._before_aliases(item).names
        if name not in aliases:
            return None if len(own) < len(aliases) or name in own[: len(aliases)] else name
        place = aliases.index(name)
        return own[place] if place < len(own) and own.count(own[place]) == 1 else None

    def _before_aliases(self, item: Item) -> Heading:
        if item in self._tables:
            return Heading(self._tables[item], is_open=False)
        if (block := item.query) is None or block.by_position or not block.targets:
            return Heading()
        if block not in self._blocks:
            self._blocks[block] = self._selected(block)
        return self._blocks[block]

    def _selected(self, block: Block) -> Heading:
        names: list[str | None] = []
        for target in block.targets:
            if not isinstance(target.expression, Star):
                names.append(self._name_of(target))
            elif len(block.items) != 1 or not stars(target, block.items[0]):
                return Heading((*names,))
            else:
                inner = self[block.items[0]]
                names += inner.names
                adds_score = block.select and block.select.hybrid
                if inner.is_open or adds_score or len(names) > MAX_COLUMNS:
                    return Heading((*names,))
        return Heading((*names,), is_open=False)


def stars(target: Target, item: Item) -> bool:
    star = target.expression
    return isinstance(star, Star) and all(each.text == item.alias for each in star.qualifiers[-1:])
