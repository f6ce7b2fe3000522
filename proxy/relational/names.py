"""What the names in a statement refer to, as far as that is certain."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from proxy.catalog.schema import DYNAMIC_FIELD, Collection, Field
from proxy.catalog.scope import SCORES
from proxy.relational.headings import Headings, stars
from sqlparse_ext.expressions import Column, Constant, Star
from sqlparse_ext.outline import Arguments, Block, Item, Outline
from sqlparse_ext.statements import Target


@dataclass(frozen=True, slots=True)
class Stored:
    """The collection that a FROM item names."""

    collection: Collection
    fields: Mapping[str, Field]  # the readable ones, by their names in the companion
    partitions: tuple[str, ...]

    def name_of(self, field: Field) -> str:
        return next((name for name, each in self.fields.items() if each is field), field.name)


class Origin(NamedTuple):
    item: Item
    field: Field


class Names:
    def __init__(
        self,
        outline: Outline,
        stored: Mapping[Item, Stored],
        temporary: Container[Item],
        lenient: Mapping[int, Origin],
        retyped: dict[int, str],
        set_functions: Mapping[str, bool],
    ) -> None:
        """`lenient` has, by position, the dynamic keys and the names that differ in case.

        `retyped` is explained in dynamic_keys.py.
        `set_functions` tells of each whether it aggregates.
        """
        self.outline, self.stored, self.lenient, self.retyped = outline, stored, lenient, retyped
        tables = {item: tuple(each.fields) for item, each in stored.items()}
        self.headings = Headings(tables, self._output_name)
        self._temporary, self._set_functions = temporary, set_functions
        self._needs: dict[Item, set[str] | None] = {}
        self.searches: set[Block] = set()
        self.readers: dict[Block, list[Item]] = defaultdict(list)
        for item in outline.items():
            if item.query:
                self.readers[item.query].append(item)
        self._within: dict[Block, list[Block]] = defaultdict(list)
        for block in outline.blocks:
            for outer in block.lineage():
                if outer.items:
                    self._within[outer].append(block)
        self._known = {name for each in stored.values() for name in each.fields}
        self._known |= {t.alias or "" for block in outline.blocks for t in block.targets}
        self._known |= {name for item in outline.items() for name in item.column_aliases}
        self._aggregated = {
            outer
            for block in outline.blocks
            if any(self._may_aggregate_outside(block, each) for each in block.arguments)
            for outer in block.lineage()
        }

    def _output_name(self, target: Target) -> str | None:
        if target.alias or not isinstance(column := target.expression, Column):
            return target.alias
        origin = self.lenient.get(column.position)
        return self.stored[origin.item].name_of(origin.field) if origin else column.name.text

    def _may_aggregate_outside(self, block: Block, call: Arguments) -> bool:
        """An aggregate belongs to the innermost level that its arguments refer to."""
        if not self._set_functions.get(call.function):
            return False
        references = block.references[call.first : call.stop]
        is_own = any(self._is_own(block, each) for each in references)
        return not is_own and bool(references or call.has_query)

    def _is_own(self, block: Block, reference: Column | Star) -> bool:
        if origin := self.lenient.get(reference.position):
            return origin.item.block is block
        if isinstance(reference, Star) or reference.qualifiers:
            return block.qualifier(reference) in block.items
        return any(reference.name.text in self.headings[each].known for each in block.items)

    def is_row_wise(self, block: Block) -> bool:
        """Whether each row that passes its conditions gives one row, whatever the others are."""
        return not (block.merges_rows or block.windows or self.calls_set_function(block))

    def calls_set_function(self, block: Block) -> bool:
        return block in self._aggregated or any(e in self._set_functions for e in block.functions)

    def is_transparent(self, block: Block) -> bool:
        """Whether a condition on its result may as well be put on its rows."""
        cuts = block.limit or block.offset or block in self.searches
        return self.is_row_wise(block) and not cuts

    def locate(self, column: Column, visible: Sequence[Item]) -> Item | None:
        if column.position in self.lenient:
            return self.lenient[column.position].item
        if column.qualifiers:
            alias = column.qualifiers[-1].text
            found = [each for each in visible if each.alias == alias and not each.hidden]
        else:
            name = column.name.text
            found = [each for each in visible if each.owns(name) and self.trace(each, name)]
        return found[0] if len(found) == 1 else None

    def origin(
        self, column: Column, visible: Sequence[Item], *, movable: bool = False
    ) -> Origin | None:
        """The field whose values a column has. If `movable`, a condition can move down to it."""
        if column.position in self.lenient:
            origin = self.lenient[column.position]
            return origin if origin.item in visible else None
        item = self.locate(column, visible)
        return self.trace(item, column.name.text, movable=movable) if item else None

    def origin_anywhere(self, column: Column, visible: Sequence[Item]) -> Origin | None:
        """The same, also for a column of an enclosing level, if its table is named."""
        block = visible[0].block
        if (named := block.qualifier(column)) and named.block is not block:
            visible = [named]
        return self.origin(column, visible)

    def temporary(self, column: Column, visible: Sequence[Item]) -> Item | None:
        """The temporary table whose values a column has, if that has a column of the name."""
        if column.qualifiers:
            found = [self.locate(column, visible)]
        else:
            found = [each for each in visible if each.owns(column.name.text)]
        tables = [each for each in found if each and each in self._temporary]
        return tables[0] if len(tables) == 1 and not tables[0].column_aliases else None

    def trace(self, item: Item, name: str, *, movable: bool = False) -> Origin | None:
        if item in self.stored:
            field = self.stored[item].fields.get(name)
            return Origin(item, field) if field and not item.column_aliases else None
        block, inner = item.query, self.headings.unaliased(item, name)
        if block is None or inner is None or block.by_position or len(block.items) != 1:
            return None
        if movable and (item.shared or not self.is_transparent(block)):
            return None
        for target in block.targets:
            if self._output_name(target) == inner:
                if not isinstance(target.expression, Column):
                    return None
                return self.origin(target.expression, block.items, movable=movable)
        if any(stars(target, block.items[0]) for target in block.targets):
            return self.trace(block.items[0], inner, movable=movable)
        return None

    def needs(self, item: Item, is_gone: Callable[[int], bool]) -> set[str] | None:
        """The names of an item's columns that may be used, and perhaps more. None for all."""
        if item not in self._needs:
            used = self._used(item, is_gone)
            self._needs[item] = self._unaliased(item, used) if item.column_aliases else used
        return self._needs[item]

    def _unaliased(self, item: Item, used: set[str] | None) -> set[str] | None:
        if used is None or item in self.stored:
            return None
        inner = {self.headings.unaliased(item, each) for each in used & {*item.column_aliases}}
        return None if None in inner else used | set(filter(None, inner))

    def _used(self, item: Item, is_gone: Callable[[int], bool]) -> set[str] | None:
        names, unread = set[str](), self._unread(item.block, is_gone)
        for block, reference in self.references(item):
            if reference.position in unread or is_gone(reference.position):
                continue
            if isinstance(reference, Star):
                passed = self._passed_on(block, reference, is_gone)
                if passed is None:
                    return None
                names |= passed
            elif self.is_whole_row(reference, item):
                return None
            elif origin := self.lenient.get(reference.position):
                names |= {
                    reference.name.text,
                    DYNAMIC_FIELD if origin.field.dynamic else origin.field.name,
                }
            else:
                names.add(reference.name.text)
        return names

    def references(self, item: Item) -> Iterator[tuple[Block, Column | Star]]:
        """Every name that may refer to an item, or to a column of it."""
        for block in self._within[item.block]:
            if block is not item.block and not block.sees_outside:
                continue
            for each in block.references:
                if each.qualifiers:
                    whole = isinstance(each, Column) and each.name.text == item.alias
                    if whole or each.qualifiers[-1].text == item.alias:
                        yield block, each
                elif isinstance(each, Column) or block is item.block:
                    yield block, each

    def is_whole_row(self, column: Column, item: Item) -> bool:
        """As `t`, or as `t.f`, which may call the function f on the row."""
        name = column.name.text
        if column.position in self.lenient or self.trace(item, name):
            return False
        if column.qualifiers and column.qualifiers[-1].text == item.alias:
            return name not in self._known and name not in SCORES
        return name == item.alias

    def _unread(self, block: Block, is_gone: Callable[[int], bool]) -> set[int]:
        """The positions of the plain columns in a select list that nothing asks for."""
        if (wanted := self._wanted(block, is_gone)) is None:
            return set()
        wanted |= {e.expression.name.text for e in block.order if isinstance(e.expression, Column)}
        return {
            each.expression.position
            for each in block.targets
            if isinstance(each.expression, Column) and self._output_name(each) not in wanted
        }

    def _passed_on(
        self, block: Block, star: Star, is_gone: Callable[[int], bool]
    ) -> set[str] | None:
        """What is used of the columns that a * in a select list hands to the level above."""
        is_listed = any(each.expression == star for each in block.targets)
        return self._wanted(block, is_gone) if is_listed else None

    def _wanted(self, block: Block, is_gone: Callable[[int], bool]) -> set[str] | None:
        keys = [each.expression for each in block.order]
        numbered = any(isinstance(each, Constant) for each in keys)
        if block.by_position or block.merges_rows or numbered:
            return None
        wanted = [self.needs(reader, is_gone) for reader in self.readers[block]]
        return None if None in wanted else set().union(*filter(None, wanted))
