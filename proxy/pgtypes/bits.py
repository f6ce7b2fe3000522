"""bit and varbit."""

import re
import struct

from proxy.pgtypes.base import Bits, PgType, Style, invalid_binary, invalid_text, unpack

_BITS = re.compile(r"[bB]?([01]*+)|[xX]([0-9a-fA-F]*+)")


def int_to_bits(value: int, length: int) -> Bits:
    """The lowest `length` bits of `value`."""
    padded = (value & ((1 << length) - 1)) << (-length % 8)
    return Bits(length, padded.to_bytes((length + 7) // 8))


def bits_to_int(bits: Bits) -> int:
    return int.from_bytes(bits.data) >> (-bits.length % 8)


def _read_bits(text: str, _: Style) -> Bits:
    match = _BITS.fullmatch(text)
    if not match:
        raise invalid_text("bit", text)
    if match[2]:
        return int_to_bits(int(match[2], 16), 4 * len(match[2]))
    return int_to_bits(int(match[1] or "0", 2), len(match[1] or ""))


def _write_bits(bits: Bits, _: Style) -> bytes:
    return f"{bits_to_int(bits):0{bits.length}b}"[: bits.length].encode()


def _receive_bits(data: bytes) -> Bits:
    (length,) = unpack(">I", data[:4], "bit")
    if len(data) != 4 + (length + 7) // 8:
        raise invalid_binary("bit")
    return int_to_bits(bits_to_int(Bits(length, data[4:])), length)  # clears the padding


def _send_bits(bits: Bits) -> bytes:
    return struct.pack(">I", bits.length) + bits.data


BIT = PgType(1560, "bit", "bit", -1, _read_bits, _write_bits, _receive_bits, _send_bits)
VARBIT = PgType(
    1562, "varbit", "bit varying", -1, _read_bits, _write_bits, _receive_bits, _send_bits
)
