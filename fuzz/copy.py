"""COPY data gives the same rows, or is refused, however it is cut into messages.

An input is three bytes of choices (options, columns, size of the messages), then the data.
"""

from codecs import BOM_UTF8, BOM_UTF16_LE
from struct import pack

from fuzz.values import pick, refusals
from proxy import pgtypes as pg
from proxy.catalog.schema import Field, Storage
from proxy.dml.copy_formats.binary import BinaryReader
from proxy.dml.copy_formats.options import read_options
from proxy.dml.copy_formats.textual import TextReader
from proxy.expressions.bindings import NO_BINDINGS
from sqlparse_ext.statements import CopyOption

FIELDS = [
    Field("s", 1, pg.VARCHAR, Storage.VARCHAR),
    Field("n", 2, pg.INT4, Storage.INT32),
    Field("v", 3, pg.VECTOR, Storage.FLOAT_VECTOR, dimension=2),
]
BINARY_HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
BINARY_ROW = pack(">hi1siiiHHff", 3, 1, b"a", 4, 7, 12, 2, 0, 0.5, 1)
CSV = {"format": "csv"}
EXAMPLES = [
    ({}, b"a\\tb\\101\\x41\t1\t[1,2]\n\\N\t\\N\t\\N\r\n\\.\n"),
    ({"delimiter": "|", "null": "", "header": "match"}, b"s|n|v\n\\|||[1,2]"),
    (CSV, '\ufeff"é ""b""\n",1,"[1,2]"\r\n,,\r\n'.encode()),
    (CSV | {"header": "on", "delimiter": ";", "encoding": "sjis"}, b"S;N;V\n\x83\x5c;1;[1,2]\n"),
    (CSV | {"quote": "'", "escape": "\\", "force_null": "*"}, b"'a\\'\\\\','','[1,2]'\n"),
    (CSV | {"quote": "^", "delimiter": "]", "force_not_null": ("s",)}, b"]1]^[1,2]^\n"),
    ({"format": "binary"}, BINARY_HEADER + 2 * BINARY_ROW + b"\xff\xff"),
]
SEEDS = [bytes([number, 2, 0]) + data for number, (_, data) in enumerate(EXAMPLES)]
WORDS = [
    *(BINARY_HEADER, BINARY_ROW, b"\xff" * 4, b"\r\n", b"\\.\n", b"\\N", b'""', b"sep=;\n"),
    *(BOM_UTF8, BOM_UTF16_LE, b"[1,2]", b"1.234,5", b"s,n,v\n"),
]


def check(data):
    if len(data) < 3:
        return
    given, fields = pick(EXAMPLES, data[0])[0], FIELDS[: 1 + data[1] % len(FIELDS)]
    listed = [CopyOption(name, value, 0) for name, value in given.items()]
    options = read_options(listed, [field.name for field in fields])
    size, body = data[2] + 1, data[3:]
    pieces = [body[at : at + size] for at in range(0, len(body), size)]
    cut, whole = rows(fields, options, pieces), rows(fields, options, [body])
    assert cut == whole


def rows(fields, options, pieces):
    """Each row with its line, or None if the data is refused."""
    is_binary = options.format == "binary"
    reader = BinaryReader(fields) if is_binary else TextReader(fields, options)
    with refusals():
        parts = [part for piece in pieces for part in reader.read([piece], last=False)]
        parts += reader.read([], last=True)
        read = [(part.lines, *part.columns(NO_BINDINGS)) for part in parts]
        return [row for columns in read for row in zip(*columns, strict=True)]
    return None
