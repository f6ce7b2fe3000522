"""pymilvus's protobuf messages, without the SDK around them.

Importing `pymilvus` itself would load pandas and read a `.env` file, so its folder of generated
modules is mounted as a package of its own.
"""

import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.metadata import distribution
from types import ModuleType
from typing import Any, TypeAlias

Message: TypeAlias = Any

_package = ModuleType("pymilvus_messages")
_package.__path__ = [str(distribution("pymilvus").locate_file("pymilvus/grpc_gen"))]
sys.modules[_package.__name__] = _package

common_pb: Any = import_module("pymilvus_messages.common_pb2")
milvus_pb: Any = import_module("pymilvus_messages.milvus_pb2")
schema_pb: Any = import_module("pymilvus_messages.schema_pb2")


def new_request(method: str, **fields: object) -> Message:
    return getattr(milvus_pb, f"{method}Request")(**fields)


def as_dict(pairs: Iterable[Message]) -> dict[str, str]:
    return {pair.key: pair.value for pair in pairs}


def add_pairs(pairs: Message, **entries: object) -> None:
    """Append KeyValuePairs, leaving out the entries that are None."""
    for key, value in entries.items():
        if value is not None:
            pairs.add(key=key, value=str(value))


def field_head(number: int, size: int) -> bytes:
    """What stands before a field of so many bytes: its key, and the size in base 128."""
    head = [number << 3 | 2]
    while size > 127:
        head.append(size & 127 | 128)
        size >>= 7
    return bytes([*head, size])
