from struct import pack

import numpy as np
import pytest
from pgvector import HalfVector, SparseVector, Vector

from proxy.companion.backend import read_rows
from proxy.pgtypes import by_oid
from tests.support.companion import failing, in_loop

VALUES = {
    "' [1, 2.50 ,-3e0] '::vector(3)": "[1,2.5,-3]",
    "'[0.1,65504]'::halfvec": "[0.099975586,65504]",
    "'{3:1, 1:2, 2:0}/5'::sparsevec": "{1:2,3:1}/5",
    "'{}/5'::sparsevec": "{}/5",
    "ARRAY[1.5, 2]::vector::real[]": "{1.5,2}",
    "'[1,2]'::varchar::vector::text": "[1,2]",
    "'[0,2,0]'::vector::sparsevec": "{2:2}/3",
    "'{2:2}/3'::sparsevec::halfvec::vector": "[0,2,0]",
    "'[1,2]'::vector <-> '[4,6]'": "5",
    "'[1,2]'::halfvec <+> '[4,6]'": "7",
    "'[1,2]'::vector <#> '[4,6]'": "-16",
    "'[1,0]'::vector <=> '[-2,0]'": "2",
    "'[0,0]'::vector <=> '[1,0]'": "NaN",
    "NULL::vector <=> '[1,0]'": None,
    "'{1:3}/9'::sparsevec <-> '{9:4}/9'": "5",
    "inner_product('{}/9'::sparsevec, '{}/9')": "0",
    "B'1100' <~> '1010'": "2",
    "B'1100' <%> '1111'": "0.5",
    "B'00' <%> '00'": "1",
    "'[1,2]'::vector + '[4,6]' - '[1,1]'": "[4,7]",
    "'[1,2]'::halfvec * '[4,6]'": "[4,12]",
    "avg(v) FROM unnest(ARRAY['[1,2]', NULL, '[2,6]']::vector[]) v": "[1.5,4]",
    "avg(v) FROM unnest(ARRAY[NULL]::vector[]) v": None,
    "sum(v) FROM unnest(ARRAY['[1,2]', NULL, '[2,6]']::halfvec[]) v": "[3,8]",
    "l2_normalize('[3,4]'::vector)": "[0.6,0.8]",
    "l2_normalize('[0,0]'::vector)": "[0,0]",
    "subvector('[1,2,3,4]'::vector, 2, 9)": "[2,3,4]",
    "vector_dims('[1,2,3]'::vector)": "3",
    "vector_norm('[3,4]')": "5",
    "vector_norm('[1e30,0]')": "1.0000000150474662e+30",
    "'[3e38]'::vector <+> '[-3e38]'": "Infinity",
    "'[10]'::vector > '[9,1]'": "t",
    "count(DISTINCT v) FROM unnest(ARRAY['[1]', '[1.0]', '[2]']::vector[]) v": "2",
    "'{vector,halfvec,sparsevec,_vector,_halfvec,_sparsevec}'::regtype[]::oid[]": (
        "{16384,16385,16386,16387,16388,16389}"
    ),
}
REFUSED = {
    "'[1,2]'::vector + '[1]'": "22000",
    "avg(v) FROM unnest(ARRAY['[1,2]', '[2]']::vector[]) v": "22000",
    "subvector('[1,2]'::vector, 3, 1)": "22000",
    "B'00' <~> '001'": "22000",
    "'1,2'::vector": "22P02",
    "'[1,x]'::vector": "22P02",
    "'[1,,2]'::vector": "22P02",
    "'[]'::vector": "22000",
    "'[NaN]'::vector": "22000",
    "'[1e39]'::vector": "22003",
    "'[65520]'::halfvec": "22003",
    "'[1,2]'::vector(3)": "22000",
    "ARRAY[1, NULL]::vector": "22004",
    "'[1,2]'::vector <-> '[1]'": "22000",
    "'{0:1}/3'::sparsevec": "22000",
    "'{1:1,1:2}/3'::sparsevec": "22000",
    "'{1:1}'::sparsevec": "22P02",
}


@pytest.mark.parametrize(("expression", "expected"), VALUES.items())
def test_values(rig, expression, expected):
    assert rig.rows(f"SELECT {expression}") == [[expected]]


@pytest.mark.parametrize(("expression", "sqlstate"), REFUSED.items())
def test_bad_values_are_refused_without_our_names(rig, expression, sqlstate):
    error = rig.error(f"SELECT {expression}")
    assert (error.sqlstate, error.where) == (sqlstate, None)


def any_finite(dtype, count):
    values = np.frombuffer(np.random.default_rng(1).bytes(count * dtype().itemsize), dtype)
    return np.append(values[np.isfinite(values)], np.array([0, -0.0, 1, 2, 0.5], dtype))


@pytest.mark.parametrize(
    ("oid", "value"),
    [
        (16384, Vector(any_finite(np.float32, 3000))),
        (16385, HalfVector(any_finite(np.float16, 3000))),
        (16386, SparseVector({0: 1.5, 70000: -2}, 100000)),
    ],
)
@in_loop
async def test_binary_forms_are_pgvectors(rig, oid, value):
    data = value.to_binary()
    async with rig.backend() as backend:
        formats = {"binary_arguments": [True], "binary_results": [True, False]}
        batch = await backend.open("SELECT $1, $1", [oid], [data], **formats)
        [[binary, text]] = read_rows(batch.data)
        assert binary == data == type(value).from_text(text.decode()).to_binary()

        async def rows():
            yield pack("!hi", 2, len(data)) + data + pack("!i", -1)

        await backend.execute(
            f"CREATE TEMP TABLE t AS SELECT NULL::{by_oid(oid).name} a, 1 b LIMIT 0"
        )
        await backend.copy_in("t", [oid, 23], rows())
        assert await backend.rows("TABLE t") == [[text.decode(), None]]
        batch = await backend.open("SELECT ARRAY[a, NULL] FROM t", binary_results=[True])
        [[array]] = read_rows(batch.data)
        batch = await backend.open("SELECT $1[1], $1[2]", [oid + 3], [array], **formats)
        assert read_rows(batch.data) == [[data, None]]
        with failing("22P03"):
            await backend.open("SELECT $1, $1", [oid], [data[:-1]], **formats)


def test_halfvec_rounds_as_ieee_754_does(rig):
    values = (np.random.default_rng(2).normal(size=900) * np.logspace(-9, 4, 900)).astype("f4")
    [[text]] = rig.rows(f"SELECT '{values.tolist()}'::halfvec")
    assert HalfVector.from_text(text).to_list() == values.astype("f2").tolist()
