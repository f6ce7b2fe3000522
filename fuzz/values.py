"""Any bytes, as any type in either format, are refused or give a value that can be sent and cast.

An input is four bytes of choices (type, format and time zone, type to cast to, its modifier), then
the value.
"""

import warnings
from contextlib import contextmanager

from proxy import pgtypes as pg
from proxy.errors import SqlError, State
from proxy.pgtypes import TYPES

STYLES = [
    pg.Style(pg.parse_timezone(zone))
    for zone in ("UTC", "America/New_York", "Pacific/Apia", "-23.5")
]
FEW_DIGITS = pg.Style(extra_float_digits=-3)
MODIFIERS = [(), (), (0,), (1,), (3,), (64,), (5, 2), (2, -3), (1000, 1000)]
MOMENTS = ["2024-03-10 02:30:00.5+05:30", "9999-12-31 23:59:59.999999", "00010101T000000 EST"]
SAMPLES = {
    (pg.BOOL,): ["yes"],
    (pg.INT2, pg.INT4, pg.INT8, pg.OID): ["-32768", "7"],
    (pg.FLOAT4, pg.FLOAT8, pg.NUMERIC): ["-12.5e3", "3.4028235e38", "1e-45", "NaN", "-inf"],
    (pg.TEXT, pg.VARCHAR, pg.BPCHAR, pg.NAME, pg.UNKNOWN): ["é 1 ", "1", "Europe/Paris"],
    (pg.BYTEA,): ["\\x00ff", "a\\001\\\\"],
    (pg.UUID,): ["{a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11}"],
    (pg.DATE, pg.TIMESTAMP, pg.TIMESTAMPTZ): [*MOMENTS, "2024/1/2 3:04 PM Asia/Tokyo"],
    (pg.INTERVAL,): ["@ 1.5 years -2 days 03:04:05.6 ago", "P1Y2M3DT4H5.5S", "1-2 3 4:05"],
    (pg.BIT, pg.VARBIT): ["101", "xdeadbeef"],
    (pg.JSON, pg.JSONB): ['{"a": [1.5e2, null, "\\u00e9\\ud83d\\ude00"], "": true}', "1e300"],
    (pg.VECTOR, pg.HALFVEC): ["[1,-2.5,6e4]", '{.5,"0"}'],
    (pg.SPARSEVEC,): ["{1:0.5,3:2}/3", '{"7": 1e-3}'],
}
WORDS = [
    *(text.encode() for texts in SAMPLES.values() for text in texts),
    *b"""NULL Infinity epoch 24:00 :60 BC AM UTC GMT-02:00 <+03>-3 e308 e-324 e999999999 65520
    2147483648 9223372036854775808 00000000 99999999 \\u0000 \\ud800 [[[[[[[[ {{ [1:2]= months
    weeks millennium microseconds \xc2\xa0 \xd9\xa3 \xc4\xb0 \xff\xff\xff\xff \x7f\xff\xff\xff
    \x80\0\0\0 \x7f\x80\0\x01""".split(),
]


def check(data):
    if len(data) < 4:
        return
    source, target = pick(TYPES, data[0]), pick(TYPES, data[2])
    binary, style = bool(data[1] % 2), pick(STYLES, data[1] // 2)
    with refusals():
        value = pg.decode(source, data[4:], binary, style)
        check_encodings(value, source, style)
        modifier = pg.type_modifier(target, pick(MODIFIERS, data[3]))
        check_encodings(pg.cast(value, source, target, style, modifier), target, style)


def check_encodings(value, pg_type, style):
    """What we write reads back as a value that we write the same."""
    for binary in False, True:
        with refusals():
            pg.encode_rows([pg_type], [[value]], [binary], FEW_DIGITS)
            [row] = pg.encode_rows([pg_type], [[value]], [binary], style)
            again = pg.decode(pg_type, row[11:], binary, style)
            assert list(pg.encode_rows([pg_type], [[again]], [binary], style)) == [row]


def pick(choices, number):
    return choices[number % len(choices)]


@contextmanager
def refusals():
    """Let through all but a proper error for the client. A warning would reach the log."""
    try:
        with warnings.catch_warnings(action="error"):
            yield
    except SqlError as error:
        assert error.sqlstate != State.INTERNAL_ERROR
        assert b"\0" not in f"{error.message}{error.detail}{error.hint}".encode()


def seeds(pg_type, text):
    value = pg_type.input(text, STYLES[0])
    forms = (pg_type, value), (pg.array_of(pg_type), [value, value, None])
    yield bytes([TYPES.index(pg_type), 0, TYPES.index(pg.TEXT), 0]) + text.encode()
    for source, each in forms:
        encodings = source.output(each, STYLES[0]), source.send(each)
        for binary, data in enumerate(encodings):
            yield bytes([TYPES.index(source), binary, TYPES.index(source), 0]) + data


SEEDS = [
    seed
    for types, texts in SAMPLES.items()
    for pg_type in types
    for text in texts
    for seed in seeds(pg_type, text)
]
