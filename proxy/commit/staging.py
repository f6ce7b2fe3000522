"""Where a transaction's tables are while its commit is put together."""

from proxy.catalog.schema import Collection
from proxy.commit.commit import Commit
from proxy.commit.rows import Keyed


class Staging:
    def __init__(self, commit: Commit, *, is_alone: bool, is_final: bool) -> None:
        self.commit = commit
        self.is_alone = is_alone  # the commit has one change, which may need no journal
        self.is_final = is_final  # otherwise all of it may still be rolled back

    async def place_of(self, table: Collection) -> tuple[Keyed, bool]:
        """The collection that takes a table's rows, and whether this commit has just made it."""
        identity = table.identity or await self.commit.target.identity(table.real_name) or ""
        return Keyed(table.real_name, identity, table.key.name, table.key.storage), False

    async def close(self) -> None:
        """Add the steps that give each table its final name."""
