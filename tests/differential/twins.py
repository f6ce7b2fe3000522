"""Runs a statement on pgmilvus and on PostgreSQL, and judges our answer.

The answers must be equal: columns with their types and modifiers, rows byte for byte, the tag or
the SQLSTATE, the transaction's status, and after a write the tables. PostgreSQL leaves four
things open, and there an answer is right if PostgreSQL could have given it:

1. Without ORDER BY, rows come in any order, and LIMIT takes any of them.
2. A condition may be evaluated for any row of its table, and any other expression for any row that
   passes WHERE, in any order. So a statement may fail with any error that one of them raises.
3. An expression need not be evaluated where its value does not matter. So a statement that fails
   in PostgreSQL may succeed, if the answer is the same whatever stands in for the failures.
4. A type's modifier is as PostgreSQL gives it before it folds constants, or after.

Two refusals that the docs state are accepted, only where they apply: see `_is_refusal_due`.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, field, replace

import psycopg
from psycopg.pq import DiagnosticField, TransactionStatus

from tests.differential.grammar import CONTENTS, KEYS, OPERANDS
from tests.differential.statements import ORACLE, OURS, sql

_NO_ROW = 0  # An expression that fails for this key does so before it has a row.


@dataclass(frozen=True)
class Answer:
    error: str | None = None
    columns: tuple = ()
    tag: str = ""
    rows: tuple = ()
    tables: tuple = ()
    message: str = field(default="", compare=False)


def read(result):
    if state := result.error_field(DiagnosticField.SQLSTATE):
        return Answer(state.decode(), message=result.get_error_message().splitlines()[0])
    if result.error_message:
        raise ConnectionError(result.get_error_message())
    numbers = range(result.nfields)
    return Answer(
        columns=tuple((result.fname(n), result.ftype(n), result.fmod(n)) for n in numbers),
        tag=(result.command_status or b"").decode(),
        rows=tuple(tuple(result.get_value(r, n) for n in numbers) for r in range(result.ntuples)),
    )


class Twins:
    def __init__(self, ours, oracle):
        self.links = ours.pgconn, oracle.pgconn
        self.protocol = "simple"  # or "text", "binary" or "prepared"
        self.has_written = False  # in the open transaction
        self.counts = Counter()

    def run(self, side, text):
        return read(self.links[side].exec_(text.encode()))

    def must(self, side, text):
        answer = self.run(side, text)
        assert not answer.error, f"{text}: {answer.message}"
        return answer.rows

    def status(self, side=ORACLE):
        return TransactionStatus(self.links[side].transaction_status)

    def tables(self, side, names=CONTENTS):
        """The rows of these tables. The two clocks differ, so `touched` is only set or not."""
        rows = []
        for name in names:
            answer = self.run(side, CONTENTS[name])
            rows += [(answer.error.encode(),)] if answer.error else []
            rows += [(*r[:-1], r[-1] and b"set") if name == "items" else r for r in answer.rows]
        return tuple(sorted(rows, key=repr))

    def control(self, statement):
        """Both answers to a statement that steers the session, if they differ."""
        self.has_written &= self.status() != TransactionStatus.IDLE
        answers = []
        for side in OURS, ORACLE:
            answer = self.run(side, statement.render(side)[0])
            tag = f"{answer.tag}, {self.status(side).name}"
            tables = self.tables(side) if self.has_written else ()
            answers.append(replace(answer, tag=tag, tables=tables))
        return answers if answers[OURS] != answers[ORACLE] else None

    def compare(self, statement):
        """Both answers, if ours is wrong. If it is right, the oracle ends in the same state."""
        in_block = self.status() == TransactionStatus.INTRANS
        self.has_written &= in_block
        ours = self._answer(OURS, statement)
        self.must(ORACLE, "SAVEPOINT attempt" if in_block else "BEGIN; SAVEPOINT attempt")
        theirs = self._answer(ORACLE, statement)
        if _agree(statement, ours, theirs):
            verdict = "the same error" if ours.error else "the same answer"
        elif ours.columns and _agree(statement, ours, self._described(statement, theirs)):
            verdict = "the modifiers from before constants are folded"
        elif ours.error and self._is_refusal_due(statement, ours):
            verdict = "a stated refusal"
        elif ours.error and ours.error in self._possible_errors(statement):
            verdict = "another error that PostgreSQL allows"
        elif theirs.error and not ours.error and self._needs_no_failure(statement, ours):
            verdict = "an answer that needs no failing expression"
        else:
            verdict = None
        self.counts[verdict or "a difference"] += 1
        self.counts["with rows"] += bool(ours.rows)
        self.has_written |= statement.rule == "write" and not ours.error
        if ours.error or not verdict:
            self.must(ORACLE, "ROLLBACK TO attempt")
        self.must(ORACLE, "RELEASE attempt" if in_block else "COMMIT")
        if ours.error and in_block and verdict:
            self.run(ORACLE, "SELECT 1 / 0")
        if verdict and self.status(OURS) != self.status():
            return replace(ours, tag=self.status(OURS).name), theirs
        return None if verdict else (ours, theirs)

    def _answer(self, side, statement):
        answer = self._send(side, statement)
        if statement.rule == "write" and not answer.error:
            text = statement.render(side)[0].lower()
            return replace(answer, tables=self.tables(side, [t for t in CONTENTS if t in text]))
        return answer

    def _send(self, side, statement, describe_only=False):
        link, (text, parameters) = self.links[side], statement.render(side)
        if self.protocol == "simple" and not describe_only:
            return self.run(side, text)
        types = [_oid(type_name) for type_name, _, _ in parameters]
        formats = [int(is_binary) for _, _, is_binary in parameters]
        values = [self._encode(*parameter) for parameter in parameters]
        if self.protocol != "prepared" and not describe_only:
            is_binary = int(self.protocol == "binary")
            return read(link.exec_params(text.encode(), values, types, formats, is_binary))
        if (failed := read(link.prepare(b"", text.encode(), types))).error:
            return failed
        described = read(link.describe_prepared(b""))
        if describe_only or described.error:
            return described
        answer = read(link.exec_prepared(b"", values, formats))
        return answer if answer.error else replace(answer, columns=described.columns)

    def _encode(self, type_name, text, is_binary):
        value = None if text is None else text.encode()
        if is_binary:
            echo = self.links[ORACLE].exec_params(b"SELECT $1", [value], [_oid(type_name)], None, 1)
            return echo.get_value(0, 0)
        return value

    def _try(self, statement):
        """The oracle's answer from the state before the statement that is being judged."""
        self.must(ORACLE, "ROLLBACK TO attempt")
        return self._answer(ORACLE, statement)

    def _is_refusal_due(self, statement, ours):
        if ours.error == "0A000":  # Milvus cannot rank rows that it has not been sent.
            is_search = statement.rule in ("hybrid", "bm25")
            return is_search and self.has_written and "transaction" in ours.message
        # In a write, a dynamic key that no row has is taken for a mistyped column.
        return ours.error == "42703" and statement.rule == "write" and any(
            f'"{key}"' in ours.message
            and not self._try(sql(f"SELECT FROM items WHERE {key} IS NOT NULL")).rows
            for key in ("color", "size")
        )  # fmt: skip

    def _failures(self, operand):
        """The SQLSTATE of an expression, by the key of each row for which it fails."""
        use = "count(*) FILTER (WHERE @it)" if operand.rule == "test" else "@it"

        def error(rows):
            return self._try(sql(f"SELECT {use} FROM items WHERE {rows}", it=operand)).error

        if not error("true"):
            return {}
        return {key: state for key in (_NO_ROW, *KEYS) if (state := error(f"id = {key}"))}

    def _stand_ins(self, operands, failing=()):
        """Each way to put values in the place of the failures of these expressions."""
        choices = []
        for operand in operands:
            if keys := [_NO_ROW] if operand in failing else list(self._failures(operand)):
                rows = "true" if _NO_ROW in keys else f"id = ANY (ARRAY{keys})"
                values = [OPERANDS[operand.rule], "NULL"] + ["false"] * (operand.rule == "test")
                choices.append([(operand, _instead(operand, rows, value)) for value in values])
        return map(dict, itertools.product(*choices))

    def _described(self, statement, answer):
        """The answer, with the columns that the oracle tells of before it plans the statement."""
        return replace(answer, columns=self._send(ORACLE, statement, describe_only=True).columns)

    def _needs_no_failure(self, statement, ours):
        # A constant may also fail in the cast to its column, which only a changed row needs.
        sets = statement.find("set") if ours.tag == "UPDATE 0" else []
        assigned = [operand for each in sets for operand in each.find(*OPERANDS)]
        variants = map(statement.swap, self._stand_ins(statement.find(*OPERANDS), assigned))
        return all(
            _agree(statement, ours, self._described(statement, self._try(variant)))
            for variant in variants
        )

    def _possible_errors(self, statement):
        operands = statement.find(*OPERANDS)
        tests = [test for cond in statement.find("cond") for test in cond.find("test")]
        for operand in operands:
            for part in operand.walk():
                if part.rule in OPERANDS:
                    failures = self._failures(part)
                    yield from failures.values() if operand in tests else [failures.get(_NO_ROW)]
        # What remains is raised for a row that passes. Try each row with one expression at a time.
        values = [operand for operand in operands if operand not in tests]
        unlimited = {limit: sql("") for limit in statement.find("limit")}
        for passing, kept in itertools.product(self._stand_ins(tests), [None, *values]):
            others = {v: _instead(v, "true", OPERANDS[v.rule]) for v in values if v is not kept}
            for single in _single_rows(statement.swap(unlimited | passing | others)):
                yield self._try(single).error


def _oid(type_name):
    return psycopg.postgres.types.get_oid(type_name) if type_name else 0


def _instead(operand, rows, value):
    return sql(f"CASE WHEN {rows} THEN {value} ELSE @it END", it=operand)


def _single_rows(statement):
    yield statement
    for rows in statement.find("rows"):
        yield from (statement.swap({rows: row}) for row in rows.find("row"))
    for where in statement.find("filter", "few"):
        yield from (statement.swap({where: sql(f"id = {k} AND (@it)", it=where)}) for k in KEYS)


def _agree(statement, ours, theirs):
    if ours.error or theirs.error:
        return ours.error == theirs.error
    if statement.rule in ("sorted", "bm25"):
        return ours == theirs
    if limit := statement.children.get("any_limit"):
        count = min(len(theirs.rows), int(limit.forms[OURS].split()[1]))
        expected = Answer(None, theirs.columns, f"SELECT {count}", ours.rows)
        is_subset = Counter(ours.rows) <= Counter(theirs.rows)
        return ours == expected and len(ours.rows) == count and is_subset
    return replace(ours, rows=Counter(ours.rows)) == replace(theirs, rows=Counter(theirs.rows))
