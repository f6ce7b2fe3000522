"""A round: new tables, then random statements, all of which follow from the round's seed."""

import random
import re
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

import psycopg
from psycopg.pq import TransactionStatus

from tests.differential import grammar
from tests.differential.statements import ORACLE, OURS, generate, quote, simpler
from tests.differential.twins import Twins

ROUND = 500  # statements
_SIDES = OURS, ORACLE
# By the transaction's status: the rule that steers the session, and its share of the statements.
_CONTROL = {
    TransactionStatus.IDLE: ("outside_block", 0.03),
    TransactionStatus.INTRANS: ("inside_block", 0.25),
    TransactionStatus.INERROR: ("failed_block", 1),
}


@dataclass
class Difference:
    kind: str
    report: str


@contextmanager
def connect(proxy, postgres):
    with psycopg.connect(postgres, autocommit=True) as admin:
        admin.execute("CREATE DATABASE differential TEMPLATE template0 LOCALE 'C.UTF-8'")
    conninfo = f"{postgres} dbname=differential options='-c jit=off -c log_min_messages=fatal'"
    with proxy.connect() as ours, psycopg.connect(conninfo, autocommit=True) as oracle:
        oracle.execute(grammar.ORACLE_FUNCTIONS)
        yield Twins(ours, oracle)


def play(twins, seed, count=ROUND, examples=3):
    """The differences of one round. The first `examples` of each kind are shrunk."""
    chance, seen = random.Random(seed), Counter()
    _create_tables(twins, chance)
    for number in range(count):
        rule, share = _CONTROL[status := twins.status()]
        if is_control := chance.random() < share:
            twins.counts["steering the session"] += 1
            answers = twins.control(statement := generate(chance, rule))
        else:
            [rule] = chance.choices(list(grammar.STATEMENTS), grammar.STATEMENTS.values())
            twins.protocol = chance.choice(["simple", "simple", "text", "binary", "prepared"])
            statement = generate(chance, rule, binding=0.6 * (twins.protocol != "simple"))
            answers = twins.compare(statement)
        if answers:
            zone = twins.links[ORACLE].parameter_status(b"TimeZone").decode()
            place = f"seed {seed}, statement {number}, {twins.protocol}, {status.name}, {zone}"
            rows = _recover(twins, zone)
            shown = []
            seen[kind := _kind(*answers)] += 1
            if not is_control and seen[kind] <= examples:
                statement, answers, shown = _shrink(twins, statement, answers, rows[0])
            _load(twins, *rows)
            yield _describe(place, statement, *answers, shown)


def _create_tables(twins, chance):
    for side, tables in enumerate([grammar.OUR_TABLES, grammar.ORACLE_TABLES]):
        twins.run(side, "ROLLBACK")
        twins.must(side, """SET TIME ZONE 'UTC'; DROP TABLE IF EXISTS items, "Owners" """)
        twins.must(side, tables)

    def rows(keys, rule):
        return [f"({key}, {generate(chance, rule).render(OURS)[0]})" for key in keys]

    _load(twins, rows(grammar.IDENTITIES, "fields"), rows(range(1, 7), "owner"))
    for command in chance.sample(grammar.STORAGE, chance.randrange(4)):
        twins.must(OURS, command)


def _load(twins, items, owners=None):
    for table, columns, rows in ("items", f"({grammar.COLUMNS})", items), ('"Owners"', "", owners):
        for side in _SIDES if rows is not None else ():
            twins.must(side, f"DELETE FROM {table}")
            if rows:
                twins.must(side, f"INSERT INTO {table} {columns} VALUES {', '.join(rows)}")


def _recover(twins, zone):
    """End the transaction after a difference, and return the oracle's rows as SQL."""
    twins.run(OURS, "ROLLBACK")
    twins.run(ORACLE, "COMMIT")
    for side in _SIDES:
        twins.must(side, f"SET TIME ZONE '{zone}'")
    if twins.run(OURS, grammar.CONTENTS["owners"]).error:
        twins.must(OURS, grammar.OWNERS)
    return [
        [f"({', '.join(quote(_text(value)) for value in row)})" for row in rows]
        for rows in (
            twins.must(ORACLE, f"SELECT {grammar.COLUMNS} FROM items ORDER BY id"),
            twins.must(ORACLE, 'SELECT * FROM "Owners" ORDER BY 1'),
        )
    ]


def _shrink(twins, statement, answers, items):
    """A simpler statement with the same kind of difference, and one row that shows it if any."""
    counts = twins.counts.copy()

    def differs(candidate):
        for side in _SIDES if candidate.rule == "write" else ():
            twins.must(side, "BEGIN")
        found = twins.compare(candidate)
        for side in _SIDES:
            twins.run(side, "ROLLBACK")
        return found if found and _kind(*found) == _kind(*answers) else None

    _load(twins, items)
    shown = []
    if differs(statement):
        while step := next(((s, found) for s in simpler(statement) if (found := differs(s))), None):
            statement, answers = step
        for row in items:
            _load(twins, [row])
            if found := differs(statement):
                text = f" id {statement.render(OURS)[0]}"
                used = [
                    c for c in grammar.COLUMNS.split(", ") if re.search(rf"[ (.]{c}(?!\w)", text)
                ]
                [values] = twins.must(ORACLE, f"SELECT {', '.join(used)} FROM items")
                answers, shown = found, dict(zip(used, map(_text, values), strict=True))
                break
    twins.counts = counts
    return statement, answers, shown


def _text(value):
    return None if value is None else value.decode(errors="backslashreplace")


def _kind(ours, theirs):
    if ours.error or theirs.error:
        return f"{ours.error or 'an answer'} for {theirs.error or 'an answer'}"
    parts = ("columns", "rows", "tag", "tables")
    return "other " + next(part for part in parts if getattr(ours, part) != getattr(theirs, part))


def _describe(place, statement, ours, theirs, row):
    def distinct(answer, other):
        if answer.error or other.error:
            return f"{answer.error} {answer.message}" if answer.error else answer.tag
        if answer.columns != other.columns:
            return answer.columns
        mine, others = answer.rows + answer.tables, other.rows + other.tables
        extra = [[*map(_text, row)] for row in Counter(mine) - Counter(others) or answer.rows]
        return f"{answer.tag} {extra[:3]}"

    text, parameters = statement.render(OURS)
    lines = [f"{text};", f"-- {place}"]
    lines += [f"-- parameters: {parameters}"] * bool(parameters) + [f"-- row: {row}"] * bool(row)
    lines += [
        f"-- pgmilvus:   {distinct(ours, theirs)}",
        f"-- PostgreSQL: {distinct(theirs, ours)}",
    ]
    cause = re.sub(r'"[^"]*"|\d+', "_", ours.message or theirs.message)
    return Difference(f"{_kind(ours, theirs)} {cause}".strip(), "\n".join(lines))
