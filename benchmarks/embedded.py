"""pgmilvus on its embedded engine, beside LanceDB and a bare numpy scan. Needs Linux.

Searches start straight after COPY, with default settings and no step that a user would not take.
Contenders take turns, every answer is checked against numpy, and times are medians.
"""

import argparse
import sys
import time
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from statistics import median
from typing import NamedTuple

from benchmarks.corpus import CANDIDATES, DIMENSION, LIMIT, Corpus, WrongAnswer
from benchmarks.report import print_machine, print_table
from benchmarks.stores import LanceDb, Pgmilvus
from benchmarks.usage import engine_megabytes

SIZES = 5_000, 50_000, 200_000
NUMPY = "numpy"
CALLS_A_TURN = 5
# BLAS threads spin for a while after their work, and would take a core from the next contender.
PAUSE_SECONDS = 0.1

LARGE_ROWS = 50_000
LOAD_BOUND = 3
NO_GROWTH = 1.2  # Medians of about a millisecond differ by up to this much through noise alone.
MEMORY_ROWS, MEMORY_MEGABYTES = 200_000, 1050


class Case(NamedTuple):
    title: str
    hybrid: bool
    after_write: bool
    small_bound: float | None  # The ratio to LanceDB that is allowed below LARGE_ROWS.
    large_bound: float


# Writes come last, because each leaves LanceDB a small fragment that slows its later searches.
CASES = (
    Case("Hybrid search", True, False, 1, 0.5),
    Case("Filtered nearest neighbours", False, False, 1, 0.5),
    Case("Hybrid search, after a write", True, True, None, 0.6),
    Case("Filtered nearest neighbours, after a write", False, True, None, 0.6),
)


def timed(function, *arguments, **options):
    started = time.perf_counter()
    answer = function(*arguments, **options)
    return (time.perf_counter() - started) * 1000, answer


def medians(contenders, turns):
    """Each contender's median, in turns at the same work with another going first each time.

    A contender takes one piece of work and returns milliseconds. The first turn is a warm-up.
    """
    names, measured = list(contenders), {name: [] for name in contenders}
    for number, turn in enumerate(turns):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(PAUSE_SECONDS)
            milliseconds = [contenders[name](work) for work in turn]
            if number:
                measured[name] += milliseconds
    return {name: median(each) for name, each in measured.items()}


def in_turns(work, size):
    return [work[start : start + size] for start in range(0, len(work), size)]


def load(stack, corpus, loads):
    """Loads new stores in turn. Returns the last of each kind, and the times to a first answer."""
    stores, measured = {}, {Pgmilvus: [], LanceDb: []}
    for number in range(loads):
        query = corpus.query()
        for kind in list(measured)[:: -1 if number % 2 else 1]:
            with ExitStack() as opened:
                store = stores[kind] = opened.enter_context(kind.empty(corpus))
                loading, _ = timed(store.load)
                answering, hits = timed(store.hybrid, query)
                corpus.check_hybrid(query, corpus.size, hits)
                measured[kind].append(loading + answering)
                if number == loads - 1:
                    stack.push(opened.pop_all())
    return stores, {kind.name: median(each) for kind, each in measured.items()}


def search(case, corpus, stores, rounds):
    # Turns with writes are short, so that LanceDB's unindexed fragments stay few.
    calls = 2 if case.after_write else CALLS_A_TURN
    queries = [corpus.query() for _ in range((rounds + 1) * calls)]
    writes = corpus.add_best_matches(queries) if case.after_write else [None] * len(queries)
    check = corpus.check_hybrid if case.hybrid else corpus.check_nearest
    answers = []

    def rows_after(write):
        return write.id + 1 if write else len(corpus.titles)

    def through(store, work):
        query, write = work
        if write:
            store.write(write)
        milliseconds, hits = timed(store.hybrid if case.hybrid else store.nearest, query)
        answers.append((store.name, query, rows_after(write), hits))
        return milliseconds

    def through_numpy(work):
        query, write = work
        limit = CANDIDATES if case.hybrid else LIMIT
        return timed(corpus.scan, query, rows_after(write), limit, filtered=not case.hybrid)[0]

    contenders = {store.name: partial(through, store) for store in stores}
    turns = in_turns(list(zip(queries, writes, strict=True)), calls)
    measured = medians(contenders | {NUMPY: through_numpy}, turns)
    # A check scans the vectors, which between two searches would empty the processor's caches.
    for name, *answer in answers:
        try:
            check(*answer)
        except WrongAnswer as error:
            error.add_note(f"{name} gave it in: {case.title}, {corpus.size:,} rows.")
            raise
    return measured


def look_up(store, key):
    milliseconds, hits = timed(store.lookup, key)
    if store.corpus.check_rows(hits, 1) != [key]:
        raise WrongAnswer(f"the lookup of {key} found {hits}")
    return milliseconds


def write_one(store, row):
    milliseconds, _ = timed(store.write, row)
    look_up(store, row.id)
    return milliseconds


def read_first(store, _):
    milliseconds, hits = timed(store.first_rows)
    store.corpus.check_rows(hits)
    return milliseconds


def growth(stores, rounds):
    """The tables of all sizes take turns, so that a change in the machine's load is not growth."""
    calls = 4 * CALLS_A_TURN
    numbers = range((rounds + 1) * calls)
    cases = {
        "Lookup by key": (look_up, lambda corpus: [corpus.some_key() for _ in numbers]),
        "One-row write": (
            write_one,
            lambda corpus: corpus.add_best_matches([corpus.query() for _ in numbers]),
        ),
        f"`LIMIT {LIMIT}`": (read_first, lambda _: numbers),
    }

    def call(measure, store, work, number):
        return measure(store, work[number])

    for title, (measure, work_for) in cases.items():
        contenders = {
            store.corpus.size: partial(call, measure, store, work_for(store.corpus))
            for store in stores
        }
        times = list(medians(contenders, in_turns(numbers, calls)).values())
        ratio = max(times[1:], default=times[0]) / times[0]
        bound = NO_GROWTH if len(times) > 1 else None
        yield [title, *(f"{each:.2f}" for each in times), f"{ratio:.2f}", *verdict(ratio, bound)]


def verdict(value, bound):
    if bound is None:
        return "none", ""
    return f"at most {bound:,g}", "met" if value <= bound else "missed"


def comparison(title, times, bound):
    cells = [times.get(name) for name in (Pgmilvus.name, LanceDb.name, NUMPY)]
    ratio = cells[0] / cells[1]
    figures = ["" if each is None else f"{each:,.{2 if each < 100 else 0}f}" for each in cells]
    return [title, *figures, f"{ratio:.2f}", *verdict(ratio, bound)]


def compare(stack, size, rounds, loads):
    """Prints the table for one size, and returns pgmilvus, which stays open on `stack`."""
    corpus = Corpus(size)
    stores, times = load(stack, corpus, loads)
    lines = [comparison("Load, up to the first answer", times, LOAD_BOUND)]
    for case in CASES:
        bound = case.large_bound if size >= LARGE_ROWS else case.small_bound
        lines.append(comparison(case.title, search(case, corpus, stores.values(), rounds), bound))
    header = ["Case", "pgmilvus, ms", "LanceDB, ms", "numpy, ms", "To LanceDB", "Target", "Verdict"]
    print_table(f"{size:,} rows", header, lines)
    return stores[Pgmilvus]


def memory(store):
    now, peak = engine_megabytes(store.proxy)
    bound = MEMORY_MEGABYTES if store.corpus.size == MEMORY_ROWS else None
    return [f"{store.corpus.size:,}", f"{now:,.0f}", f"{peak:,.0f}", *verdict(peak, bound)]


def run(sizes, rounds, loads):
    print_machine()
    print(
        f"LanceDB {version('lancedb')}, numpy {version('numpy')}. {DIMENSION} dimensions, "
        f"the top {LIMIT}, and {CANDIDATES} candidates a branch. numpy scans the vectors only."
    )
    with ExitStack() as stack:
        stores = [compare(stack, size, rounds, loads) for size in sizes]
        columns = [f"{size:,} rows, ms" for size in sizes]
        header = ["Case", *columns, "To the smallest", "Target", "Verdict"]
        print_table("Growth with the table", header, list(growth(stores, rounds)))
        header = ["Rows", "Resident, MB", "Peak, MB", "Target for the peak", "Verdict"]
        print_table("The engine's memory", header, map(memory, stores))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embedded", description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=SIZES, metavar="ROWS")
    parser.add_argument("--rounds", type=int, default=10, help="turns that each contender takes")
    parser.add_argument("--loads", type=int, default=3, help="times that each table is loaded")
    given = parser.parse_args()
    if min(given.sizes) < 2 * CANDIDATES or min(given.rounds, given.loads) < 1:
        parser.error(f"it takes at least {2 * CANDIDATES} rows, one round and one load")
    sys.stdout.reconfigure(line_buffering=True)
    run(sorted(set(given.sizes)), given.rounds, given.loads)


if __name__ == "__main__":
    main()
