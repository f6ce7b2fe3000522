"""Texts as numbered terms, and the inverted index over them.

Analysing word by word would be slow in Python. So Arrow cuts a whole column at its spaces, only
the distinct pieces are analysed, and Arrow puts the results back in place. That is exact, as no
tokenizer looks across a space. An analyzer that keeps spaces as tokens gets whole texts instead.
Where the analyzer would do so anyway, Arrow also lowers the case and trims closing marks, which
leaves fewer distinct pieces.

A sparse vector is a run of ENTRY in a binary column, as in Milvus's messages and Lite's files.
A BM25 column holds such vectors of term numbers and counts.
"""

import struct
import threading
from array import array
from collections import Counter
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from proxy.engine import lite
from proxy.engine.analyzers import Analyzer, Tokens
from proxy.engine.calls import heartbeat

ENTRY = np.dtype([("term", "<u4"), ("weight", "<f4")])

_STEP = np.dtype([("term", "<i4"), ("advance", "<i4")])  # a term, or -1, and the way to the next
_pack_step = struct.Struct("<ii").pack
_PIECES_KEPT, _LONGEST_PIECE_KEPT = 250_000, 40
_BYTES_AT_ONCE = 4 << 20
_HASHED_TOGETHER = 100


class Occurrences(NamedTuple):
    rows: np.ndarray
    terms: np.ndarray
    positions: np.ndarray  # they count on from row to row


def unpacked(column: pa.Array, entry: np.dtype = ENTRY) -> tuple[np.ndarray, np.ndarray]:
    """The entries of a binary column, and where each row starts among them. Nothing is copied."""
    _, offsets, data = column.buffers()
    starts = np.frombuffer(offsets, "<i4", len(column) + 1, column.offset * 4)
    first, size = int(starts[0]), int(starts[-1] - starts[0]) // entry.itemsize
    return np.frombuffer(data or b"", entry, size, first), (starts - first) // entry.itemsize


def _packed(entries: np.ndarray, starts: np.ndarray) -> pa.Array:
    offsets = (starts * ENTRY.itemsize).astype("<i4")
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(entries.view("u1"))]
    return pa.Array.from_buffers(pa.binary(), len(starts) - 1, buffers)


def _hashes(terms: list[str]) -> list[int]:
    """Lite's hash of each term, which is FNV-1a. Many are hashed together, a byte at a time."""
    if len(terms) < _HASHED_TOGETHER:
        return list(map(lite.term_hash, terms))
    data, starts = unpacked(pa.array(terms, pa.string()), np.dtype("u1"))
    hashes, left = np.full(len(terms), 2166136261, np.uint32), np.arange(len(terms))
    for place in count():
        if len(left := left[starts[left] + place < starts[left + 1]]) < _HASHED_TOGETHER:
            break
        hashes[left] = (hashes[left] ^ data[starts[left] + place]) * np.uint32(16777619)
    hashes[left] = [lite.term_hash(terms[number]) for number in left]
    numbers: list[int] = hashes.tolist()
    return numbers


class Vocabulary:
    """The terms of one field. They are numbered rather than hashed, so no two are confused."""

    def __init__(self, analyzer: Analyzer) -> None:
        self._analyzer = analyzer
        self._lock = threading.Lock()
        self._numbers: dict[str, int] = {}
        self._hashes = array("I")  # by number
        self._unhashed: list[str] = []
        self._pieces: dict[str, bytes] = {}

    def tokens(self, text: str) -> Tokens:
        with self._lock:
            return self._analyzer.analyze(text)[0]

    def number(self, term: str) -> int | None:
        return self._numbers.get(term)

    def query(self, text: str) -> dict[int, float]:
        """How often the text has each term that some row has had."""
        counts = Counter(term for term, _ in self.tokens(text))
        return {self._numbers[term]: n for term, n in counts.items() if term in self._numbers}

    def vectors(self, texts: pa.Array) -> pa.Array:
        """The terms of each text, with their counts."""
        step = max(1, len(texts) * _BYTES_AT_ONCE // max(1, texts.nbytes))
        parts = [self._vectors(texts.slice(at, step)) for at in range(0, len(texts), step)]
        return pa.concat_arrays(parts or [pa.array([], pa.binary())])

    def hashed(self, vectors: pa.Array) -> pa.Array:
        """The vectors as Lite stores them, so that it can search the folder too."""
        entries, starts = unpacked(vectors)
        entries = entries.copy()
        with self._lock:  # an array cannot grow while numpy looks at it
            self._hashes.extend(_hashes(self._unhashed))
            self._unhashed.clear()
            entries["term"] = np.frombuffer(self._hashes, "I")[entries["term"]]
        return _packed(entries, starts)

    def occurrences(self, texts: pa.Array) -> Occurrences:
        heartbeat()
        pieces, firsts = texts.fill_null(""), np.arange(len(texts) + 1)
        if self._analyzer.ignores_case:
            pieces = pc.ascii_lower(pieces)
        if self._analyzer.drops_spaces:
            split = pc.split_pattern(pieces, " ")
            pieces, firsts = split.values, split.offsets.to_numpy()
        if marks := self._analyzer.ignored_marks:
            pieces = pc.ascii_rtrim(pieces, marks)
        distinct = pieces.dictionary_encode()
        with self._lock:
            strings = distinct.dictionary.to_numpy(zero_copy_only=False).tolist()
            known = map(self._pieces.get, strings)
            analysed = [steps or self._steps(e) for e, steps in zip(strings, known, strict=True)]
        steps, starts = unpacked(pa.array(analysed, pa.binary()).take(distinct.indices), _STEP)
        rows = np.repeat(np.arange(len(texts)), np.diff(starts[firsts]))
        positions = np.cumsum(steps["advance"]) - steps["advance"]
        real = np.flatnonzero(steps["term"] >= 0)
        return Occurrences(rows[real], steps["term"][real], positions[real])

    def _vectors(self, texts: pa.Array) -> pa.Array:
        found = self.occurrences(texts)
        pairs, counts = np.unique(found.rows << 32 | found.terms, return_counts=True)
        entries = np.empty(len(pairs), ENTRY)
        entries["term"], entries["weight"] = pairs & 0xFFFFFFFF, counts
        return _packed(entries, np.searchsorted(pairs, np.arange(len(texts) + 1) << 32))

    def _steps(self, piece: str) -> bytes:
        tokens, end = self._analyzer.analyze(piece)
        numbers, steps, number, at = self._numbers, [], -1, 0
        for term, position in tokens:
            if number >= 0 or position:
                steps.append(_pack_step(number, position - at))
            number, at = numbers.get(term, -1), position
            if number < 0:
                number = numbers[term] = len(numbers)
                self._unhashed.append(term)
        packed = _pack_step(number, end + self._analyzer.space_width - at)
        if steps:
            packed = b"".join([*steps, packed])
        if len(piece) <= _LONGEST_PIECE_KEPT:
            if len(self._pieces) >= _PIECES_KEPT:
                self._pieces.clear()
            self._pieces[piece] = packed
        return packed


class Postings:
    """For each term of a segment's sparse vectors, the rows that have it and its weight there."""

    def __init__(self, vectors: pa.Array) -> None:
        entries, starts = unpacked(vectors)
        rows = np.repeat(np.arange(len(vectors), dtype=np.uint16), np.diff(starts))
        # Sorting numbers is several times as fast as argsort, so each carries its own place.
        pairs = entries["term"].astype(np.uint64) << 32 | np.arange(len(entries), dtype=np.uint64)
        pairs.sort()
        terms, order = (pairs >> 32).astype(np.uint32), (pairs & 0xFFFFFFFF).view(np.int64)
        firsts = np.flatnonzero(np.r_[True, terms[1:] != terms[:-1]][: len(terms)])
        self._terms, self._starts = terms[firsts], np.r_[firsts, len(terms)]
        self._rows, self._weights = rows[order], entries["weight"][order]
        self.lengths = np.bincount(rows, entries["weight"], len(vectors))

    def find(self, terms: Sequence[int]) -> list[tuple[np.ndarray, np.ndarray]]:
        wanted = np.array(terms, np.uint32)
        firsts = self._starts[self._terms.searchsorted(wanted)].tolist()
        ends = self._starts[self._terms.searchsorted(wanted, "right")].tolist()
        return [(self._rows[a:b], self._weights[a:b]) for a, b in zip(firsts, ends, strict=True)]


def rows_with_phrase(
    found: Occurrences, phrase: Sequence[tuple[int, int]], slop: int
) -> np.ndarray:
    """The rows that have these terms at these relative positions, give or take `slop` moves in all.

    Each occurrence says where the phrase would begin. Going from one term's to the next term's
    costs the distance between the two, and a row matches if its cheapest way is within the slop.
    """
    begins = cost = rows = np.zeros(0, np.int64)
    for number, (term, position) in enumerate(phrase):
        chosen = found.terms == term
        later = (found.rows[chosen] << 33) + found.positions[chosen] - position
        order = later.argsort(kind="stable")
        later, rows = later[order], found.rows[chosen][order]
        cost = _cheapest(begins, cost, later) if number else np.zeros(len(later), np.int64)
        begins, rows, cost = later[cost <= slop], rows[cost <= slop], cost[cost <= slop]
        if not len(rows):
            break
    return rows


def _cheapest(sources: np.ndarray, cost: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """For each target, the least of a source's cost plus its distance. Both are sorted."""
    far, at = 1 << 60, sources.searchsorted(targets)
    from_left = np.r_[far, np.minimum.accumulate(cost - sources)][at] + targets
    from_right = np.r_[np.minimum.accumulate((cost + sources)[::-1])[::-1], far][at] - targets
    least: np.ndarray = np.minimum(from_left, from_right)
    return least
