"""A collection's definition as a server has it, and the part of it that Milvus Lite understands.

Lite's schema.json has no place for an index's name, a vector of bits or an `icu` tokenizer. So the
definition is kept whole in one property there, and Lite's own entries say what Lite needs in order
to read the rows. A collection without the property is one that Lite made.
"""

import json
import re
import threading
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import pyarrow as pa
from google.protobuf.json_format import MessageToDict, ParseDict
from pymilvus.grpc_gen import schema_pb2 as types

from proxy.engine import lite
from proxy.engine.analyzers import Analyzer, as_lite_meant, read_settings
from proxy.engine.calls import Code, Message, Refusal, as_dict, as_pairs, unsupported
from proxy.engine.terms import Vocabulary

PROPERTY = "pgmilvus.engine"
VERSION = 1
DYNAMIC, SEQ, PARTITION = "$meta", "_seq", "_partition"
MAX_DIMENSION = 32_768

# In memory and in files these are all float32, with a byte of a binary vector as one number.
DENSE = (
    types.FloatVector,
    types.Float16Vector,
    types.BFloat16Vector,
    types.Int8Vector,
    types.BinaryVector,
)
SPARSE = types.SparseFloatVector
_NAME = re.compile(r"[A-Za-z_]\w{0,254}", re.ASCII)
_BYTES_PER_CHARACTER = 4


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    type: int
    element: int = 0
    width: int = 0  # the numbers in a dense vector
    max_length: int = 0
    max_capacity: int = 0
    nullable: bool = False
    default: Any = None
    analyzer: str = ""

    @property
    def is_vector(self) -> bool:
        return self.type in DENSE or self.type == SPARSE


class Index(msgspec.Struct, frozen=True):
    field: str
    params: dict[str, str]

    @property
    def metric(self) -> str:
        return self.params.get("metric_type", "")

    @property
    def options(self) -> dict[str, Any]:
        nested: dict[str, Any] = json.loads(self.params.get("params") or "{}")
        return nested | self.params


class Record(msgspec.Struct, frozen=True):
    """What PROPERTY holds."""

    version: int
    id: int
    revision: int
    schema: dict[str, Any]
    indexes: dict[str, Index]  # by name
    loaded: bool


class Schema:
    def __init__(self, message: Message, stored: Any) -> None:
        self.message = message
        self.stored = stored  # Lite's CollectionSchema
        self.arrow = lite.build_wal_data_schema(stored)
        self.no_rows = pa.RecordBatch.from_pylist([], self.arrow)
        self.fields = {each.name: _field(each) for each in message.fields}
        if message.enable_dynamic_field:
            self.fields[DYNAMIC] = Field(DYNAMIC, types.JSON, default="{}")
        key = next(each for each in message.fields if each.is_primary_key)
        self.key, self.auto_id = self.fields[key.name], bool(key.autoID)
        self.partition_key = next((e.name for e in message.fields if e.is_partition_key), None)
        self.functions = {each.output_field_names[0]: each for each in stored.functions}
        self.bm25 = {  # the text of each BM25 field
            each.output_field_names[0]: each.input_field_names[0]
            for each in message.functions
            if each.type == types.BM25
        }
        self._vocabularies: dict[str, Vocabulary] = {}
        self._lock = threading.Lock()

    def field(self, name: str) -> Field:
        if name not in self.fields:
            raise Refusal(f"field {name} not exist", Code.FIELD_NOT_FOUND)
        return self.fields[name]

    def vocabulary(self, name: str) -> Vocabulary:
        with self._lock:
            if name not in self._vocabularies:
                analyzer = Analyzer(read_settings(self.fields[name].analyzer))
                self._vocabularies[name] = Vocabulary(analyzer)
            return self._vocabularies[name]

    @cached_property
    def embedders(self) -> dict[str, Any]:
        functions = {name: each for name, each in self.functions.items() if name not in self.bm25}
        return {name: lite.create_embedding_provider(e.params) for name, e in functions.items()}

    def with_field(self, added: Message) -> "Schema":
        message = deepcopy(self.message)
        message.fields.append(added)
        wider = new_schema(message)
        wider.stored.fields[:-1] = self.stored.fields
        # The rows in memory go on using these term numbers.
        wider._vocabularies = wider._vocabularies | self._vocabularies
        return wider


def check_name(name: str, kind: str) -> None:
    if not _NAME.fullmatch(name):
        raise Refusal(
            f"invalid {kind} name: {name[:300]!r}. It has up to 255 letters, digits and "
            "underscores, and does not begin with a digit"
        )


def new_schema(message: Message) -> Schema:
    for number, field in enumerate(message.fields, 100):
        field.fieldID = number
        field.autoID |= message.autoID and field.is_primary_key
        field.is_function_output = any(
            field.name in each.output_field_names for each in message.functions
        )
        _check_field(field)
    stored = lite.schema_from_message(_for_lite(message))
    for each in stored.fields:
        if isinstance(each.default_value, bytes):
            each.default_value = each.default_value.decode()
    lite.validate_schema(stored)
    schema = Schema(message, stored)
    for each in schema.fields.values():
        if each.analyzer:
            schema.vocabulary(each.name)
    return schema


def _check_field(field: Message) -> None:
    check_name(field.name, "field")
    settings = as_dict(field.type_params)
    if "multi_analyzer_params" in settings:
        raise unsupported("multi_analyzer_params")
    if field.data_type in DENSE:
        bits = 8 if field.data_type == types.BinaryVector else 1
        dimension = int(settings.get("dim", 0))
        if dimension % bits or not 0 < dimension <= MAX_DIMENSION * bits:
            raise Refusal(f"invalid dimension: {dimension} of field {field.name}")


def _for_lite(message: Message) -> Message:
    plain = deepcopy(message)
    plain.autoID = False
    for field in plain.fields:
        settings = as_dict(field.type_params)
        settings.pop("analyzer_params", None)
        if field.data_type in DENSE:
            settings["dim"], field.data_type = str(_field(field).width), types.FloatVector
        field.autoID &= field.data_type == types.Int64
        _set_type_params(field, settings)
    return plain


def _set_type_params(field: Message, settings: dict[str, str]) -> None:
    del field.type_params[:]
    field.MergeFrom(types.FieldSchema(type_params=as_pairs(settings)))


def _field(message: Message) -> Field:
    settings, slot = as_dict(message.type_params), message.default_value.WhichOneof("data")
    default = getattr(message.default_value, slot) if slot else None
    return Field(
        name=message.name,
        type=message.data_type,
        element=message.element_type,
        width=int(settings.get("dim", 0)) // (8 if message.data_type == types.BinaryVector else 1),
        max_length=int(settings.get("max_length", 0)),
        max_capacity=int(settings.get("max_capacity", 0)),
        nullable=message.nullable,
        default=default.decode() if isinstance(default, bytes) else default,
        analyzer=settings.get("analyzer_params", ""),
    )


def schema_record(schema: Schema) -> dict[str, Any]:
    return MessageToDict(schema.message, preserving_proto_field_name=True)


def read_record(stored: Any, identity: int) -> tuple[Schema, Record]:
    """Take the definition out of Lite's schema. `identity` serves a collection that has none."""
    if (text := stored.properties.pop(PROPERTY, None)) is None:
        schema = Schema(_made_by_lite(stored), stored)
        return schema, Record(VERSION, identity, identity, schema_record(schema), {}, loaded=True)
    if (version := json.loads(text)["version"]) != VERSION:
        raise unsupported(f"format version {version} of {PROPERTY}. A later pgmilvus wrote it")
    record = msgspec.json.decode(text, type=Record)
    return Schema(ParseDict(record.schema, types.CollectionSchema()), stored), record


def _made_by_lite(stored: Any) -> Message:
    message = lite.schema_to_message("", stored)
    for number, (field, own) in enumerate(zip(message.fields, stored.fields, strict=True), 100):
        field.fieldID, settings = number, as_dict(field.type_params)
        if own.max_length:  # Lite counts characters, and a server bytes
            settings["max_length"] = str(own.max_length * _BYTES_PER_CHARACTER)
        if isinstance(own.analyzer_params, dict) and own.analyzer_params:
            settings["analyzer_params"] = json.dumps(as_lite_meant(own.analyzer_params))
        _set_type_params(field, settings)
    return message


def lite_index(schema: Schema, index: Index) -> Any:
    """What Lite is told of an index: one that it can load, with the same metric, or nothing."""
    field = schema.fields[index.field]
    if not field.is_vector:
        return None
    method = "SPARSE_INVERTED_INDEX" if field.type == SPARSE else "FLAT"
    metric = "L2" if field.type == types.BinaryVector else index.metric
    return lite.IndexSpec(field.name, method, metric, {})


def current_indexes(schema: Schema, record: Record, specs: Mapping[str, Any]) -> dict[str, Index]:
    """The recorded indexes, except where Lite has since made or dropped one."""
    indexes = {
        name: index
        for name, index in record.indexes.items()
        if lite_index(schema, index) == specs.get(index.field)
    }
    for name in sorted(specs.keys() - {index.field for index in indexes.values()}):
        spec = specs[name]
        params = {"index_type": spec.index_type, "params": json.dumps(dict(spec.build_params))}
        if spec.metric_type != "NONE":
            params["metric_type"] = spec.metric_type
        indexes[name] = Index(name, params)
    return indexes
