import asyncio
from struct import pack

import pytest

from proxy.companion.backend import BATCH_BYTES, read_rows
from tests.support.companion import HOME, failing, in_loop


@in_loop
async def test_formats_are_chosen_for_each_parameter_and_column(rig):
    async with rig.backend() as backend:
        batch = await backend.open(
            "SELECT $1 + $2 AS a, $1 AS b, $3::text",
            [23, 23],
            [b"1", pack("!i", 2), None],
            binary_arguments=[False, True, False],
            binary_results=[True, False, False],
        )
    assert read_rows(batch.data) == [[pack("!i", 3), b"1", None]]
    assert batch.tag == "SELECT 1"


@in_loop
async def test_describe_gives_types_and_origins(rig):
    async with rig.backend() as backend:
        oids, [column] = await backend.describe("SELECT dense FROM papers WHERE year > $1")
        assert await backend.describe("SET work_mem = 100") == ((), None)
    assert (oids, column.type_oid, column.modifier, column.number) == ((20,), 16384, 384, 4)
    assert column.table_oid == rig.companion.table_oid(HOME, "papers") > 0


@in_loop
async def test_describe_leaves_a_transaction_as_it_was(rig):
    async with rig.backend() as backend:
        await backend.execute("BEGIN")
        await backend.describe("TABLE papers")
        with failing("42703") as caught:
            await backend.describe("SELECT 'é', titel FROM papers")
        assert (caught.value.position, "title" in caught.value.hint) == (12, True)
        assert await backend.rows("SELECT FROM pg_locks WHERE relation = 'papers'::regclass") == []


@in_loop
async def test_a_large_result_comes_in_bounded_batches(rig):
    async with rig.backend() as backend:
        batches = [await backend.open("SELECT repeat('x', 99), generate_series(1, 50000)")]
        while batches[-1].tag is None:
            batches.append(await backend.fetch())
    assert max(len(each.data) for each in batches) <= 2 * BATCH_BYTES + 200
    assert [int(row[1]) for b in batches for row in read_rows(b.data)] == list(range(1, 50001))


@in_loop
async def test_an_error_after_rows_is_not_taken_for_the_end(rig):
    async with rig.backend() as backend:
        with failing("22012"):
            await backend.open("SELECT 1 / (90000 - generate_series(1, 90000))")
            await backend.finish()


@in_loop
async def test_cancelling_stops_the_query_and_keeps_the_backend(rig):
    async with rig.backend() as backend:
        for delay in (0, 0.05):
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(delay):
                    await backend.execute("SELECT pg_sleep(60)")
        await backend.open("SELECT generate_series(1, 1e12)")
        await backend.cancel()
        assert await backend.rows("SELECT 1") == [["1"]]


@in_loop
async def test_copy_in_keeps_all_rows_or_none(rig):
    async def chunks(fail):
        yield pack("!hii", 1, 4, 7) * 3
        if fail:
            raise LookupError

    async with rig.backend() as backend:
        await backend.execute("CREATE TEMP TABLE t (a int)")
        with pytest.raises(LookupError):
            await backend.copy_in("t", [23], chunks(fail=True))
        with failing("42P01"):
            await backend.copy_in("missing", [23], chunks(fail=False))
        assert await backend.copy_in("t", [23], chunks(fail=False)) == "COPY 3"
        assert await backend.rows("SELECT sum(a) FROM t") == [["21"]]


@in_loop
async def test_notices_reach_their_listener(rig):
    heard = []
    async with rig.backend() as backend:
        backend.on_notice = lambda notice, severity: heard.append((severity, notice.sqlstate))
        await backend.execute("COMMIT")
    assert heard == [("WARNING", "25P01")]
