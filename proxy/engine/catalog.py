"""The databases, collections and aliases of a folder."""

import json
import shutil
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from proxy.engine import lite
from proxy.engine.calls import Code, Refusal, holding
from proxy.engine.collection import Collection, save_definition, timestamp
from proxy.engine.disk import need_room, sync
from proxy.engine.schema import VERSION, Record, Schema, check_name, schema_record

DEFAULT_DATABASE = "default"


class _Lite(lite.MilvusLite):  # type: ignore[misc]
    def _save_aliases(self, database_name: str = DEFAULT_DATABASE) -> None:
        """Lite's own syncs nothing, so a loss of power could leave the file empty."""
        path = Path(self._aliases_path(database_name))
        new = path.with_suffix(".json.tmp")
        new.write_text(json.dumps(self._aliases(database_name), indent=2, sort_keys=True))
        sync(new)
        sync(new.replace(path).parent)


class Catalog:
    """A folder's databases. Lite locks it and keeps the aliases, but opens no collection."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.lite = _Lite(str(folder))
        for parent in folder.absolute().parents:  # they may be new
            with suppress(OSError):
                sync(parent)
        self.lock = threading.RLock()  # for changes of what exists
        self._databases = {name: Database(self, name) for name in self.lite.list_databases()}

    @property
    def names(self) -> list[str]:
        return sorted(self._databases)

    def database(self, name: str) -> "Database":
        if (database := self._databases.get(name or DEFAULT_DATABASE)) is None:
            raise Refusal(f"database not found[database={name}]", Code.DATABASE_NOT_FOUND)
        return database

    def create(self, name: str, properties: dict[str, str]) -> None:
        check_name(name, "database")
        with holding(self.lock):
            need_room(self.folder)
            self.lite.create_database(name, properties)
            self._databases[name] = Database(self, name)

    def drop(self, name: str) -> None:
        with holding(self.lock):
            if name in self._databases:
                self.lite.drop_database(name)
                sync(self._databases.pop(name).folder.parent)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """The name for a folder on its way in or out. Lite removes what a crash leaves there."""
        path = Path(self.lite._database_staging_root(), uuid4().hex)
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def close(self) -> None:
        for database in self._databases.values():
            database.close()
        self.lite.close()


class Database:
    def __init__(self, catalog: Catalog, name: str) -> None:
        self.catalog, self.name = catalog, name
        self._lite = catalog.lite
        self.properties: dict[str, Any] = self._lite.describe_database(name)["properties"]
        self._open: dict[str, Collection] = {}
        collections = Path(self._lite._collections_root(name))
        collections.mkdir(exist_ok=True)
        self.folder = collections.parent
        # It is new, or an engine may have died before it had synced a change.
        sync(collections, self.folder, *([] if name == DEFAULT_DATABASE else [self.folder.parent]))
        self._finish_renames()

    @property
    def names(self) -> list[str]:
        return list(self._lite.list_collections(self.name))

    def collection(self, name: str) -> Collection:
        if (found := self.find(name)) is None:
            reason = f"collection not found[database={self.name}][collection={name}]"
            raise Refusal(reason, Code.COLLECTION_NOT_FOUND)
        return found

    def find(self, name: str) -> Collection | None:
        if found := self._open.get(self._lite.resolve_collection_name(name, self.name)):
            return found
        with holding(self.catalog.lock):  # under which no rename is half done
            name = self._lite.resolve_collection_name(name, self.name)
            if name not in self._open and name in self.names:
                identity = 1 + zlib.crc32(f"{self.name}/{name}".encode())
                self._open[name] = Collection(self._folder(name), identity, self.properties)
            return self._open.get(name)

    def create(self, name: str, schema: Schema, properties: dict[str, str]) -> None:
        check_name(name, "collection")
        with holding(self.catalog.lock), self.catalog.scratch() as scratch:
            self._check_no_alias(name)
            described, identity = schema_record(schema), timestamp()
            if found := self.find(name):
                if (found.record.schema, found.properties) != (described, properties):
                    raise Refusal(f"create duplicate collection with different parameters: {name}")
                return
            need_room(self.catalog.folder)
            record = Record(VERSION, identity, identity, described, {}, loaded=False)
            save_definition(scratch, name, schema, properties, record)
            sync(scratch.rename(self._vacant(name)).parent)

    def drop(self, name: str) -> None:
        with self.catalog.scratch() as trash, holding(self.catalog.lock):
            self._check_no_alias(name)
            if found := self.find(name):
                if aliases := self.aliases(name):
                    raise Refusal(f"collection {name} cannot be dropped: it has aliases {aliases}")
                found.drop(trash)
                del self._open[name]

    def rename(self, old: str, new: str) -> None:
        check_name(new, "collection")
        with holding(self.catalog.lock):
            self._check_no_alias(old)
            found, aliases = self.collection(old), self.aliases(old)
            if self.find(new):
                raise Refusal(f"duplicated new collection name {new}")
            with found.moving(self._vacant(new)):
                self._open[new] = self._open.pop(old)
                for alias in aliases:
                    self._lite.alter_alias(new, alias, self.name)

    def set_properties(self, properties: dict[str, str], removed: list[str]) -> None:
        with holding(self.catalog.lock):
            self._lite.alter_database_properties(self.name, properties, removed)
            sync(self.folder)
            current = self._lite.describe_database(self.name)["properties"]
            self.properties.clear()  # its collections look at this very dict
            self.properties.update(current)

    def aliases(self, collection: str = "") -> list[str]:
        with holding(self.catalog.lock):
            return list(self._lite.list_aliases(collection, self.name))

    def target(self, alias: str) -> str:
        if alias not in self.aliases():
            raise Refusal(f"alias not found[alias={alias}]", Code.ALIAS_NOT_FOUND)
        return str(self._lite.resolve_collection_name(alias, self.name))

    def set_alias(self, alias: str, collection: str, *, exists: bool) -> None:
        check_name(alias, "alias")
        with holding(self.catalog.lock):
            name = self.collection(collection).name
            if alias in self.names:
                raise Refusal(f"alias and collection name conflict: {alias}", Code.ALIAS_CONFLICT)
            if exists:
                self.target(alias)
                self._lite.alter_alias(name, alias, self.name)
            elif alias not in self.aliases():
                self._lite.create_alias(name, alias, self.name)
            elif self.target(alias) != name:
                raise Refusal(f"alias already exist[alias={alias}]", Code.ALIAS_EXISTS)

    def drop_alias(self, alias: str) -> None:
        with holding(self.catalog.lock):
            self._lite.drop_alias(alias, self.name)

    def close(self) -> None:
        for collection in self._open.values():
            collection.close()

    def _finish_renames(self) -> None:
        """Point aliases at collections that a crash has left between two names."""
        with suppress(ValueError):  # a damaged file fails the calls that need it, not the start
            names, targets = self.names, self._lite._aliases(self.name)
            lost = {alias: target for alias, target in targets.items() if target not in names}
            for name in names if lost else ():
                earlier = lite.load_schema(str(self._folder(name) / lite.SCHEMA_FILENAME))[0]
                for alias in (each for each in lost if lost[each] == earlier):
                    self._lite.alter_alias(name, alias, self.name)

    def _check_no_alias(self, name: str) -> None:
        if name in self.aliases():
            raise Refusal(f"{name} is an alias, not a collection")

    def _folder(self, name: str) -> Path:
        return Path(self._lite._collection_dir(name, self.name))

    def _vacant(self, name: str) -> Path:
        """The folder for a new name, cleared of what Lite leaves if it dies during a drop."""
        folder = self._folder(name)
        if (folder / lite.SCHEMA_FILENAME).exists():  # where the disk ignores letter case
            raise Refusal(f"the name {name} differs from another collection's only in case")
        shutil.rmtree(folder, ignore_errors=True)
        return folder
