"""Indexes that the SDK asked for lose no row, and dynamic keys keep their JSON types."""

import numpy as np
import pytest
from pymilvus import DataType

from tests.support.engine import embedded_only

pytestmark = embedded_only

VECTORS = np.random.default_rng(3).normal(size=(5000, 8)).astype(np.float32)
INDEXES = ["AUTOINDEX", "HNSW_SQ", "IVF_FLAT"]


def create(sdk, index):
    schema = sdk.create_schema(enable_dynamic_field=True)
    schema.add_field("id", DataType.INT64, is_primary=True)
    schema.add_field("v", DataType.FLOAT_VECTOR, dim=8)
    indexes = sdk.prepare_index_params()
    indexes.add_index("v", index_type=index, metric_type="IP")
    sdk.create_collection(index.lower(), schema=schema, index_params=indexes)
    sdk.insert(index.lower(), [{"id": n, "v": v} for n, v in enumerate(VECTORS.tolist())])
    sdk.flush(index.lower())


@pytest.fixture(scope="module", autouse=True)
def collections(sdk):
    for index in INDEXES:
        create(sdk, index)
    sdk.create_collection("mixed", dimension=2)
    values = [(True, 1.0, "e" * 5000), (1, True, "eee#"), (False, 2.5, "")]
    rows = [dict(zip("ift", each, strict=True)) for each in values]
    sdk.insert("mixed", [{"id": n, "vector": [1, 0], **row} for n, row in enumerate(rows)])
    yield
    for name in (*INDEXES, "mixed"):
        sdk.drop_collection(name.lower())


def keys(db, sql):
    return [key for (key,) in db.execute(sql)]


@pytest.mark.parametrize("index", INDEXES)
def test_a_filtered_branch_finds_every_row(db, index):
    chosen = range(0, 5000, 70)
    branch = f"v <#> {VECTORS[0].tolist()} LIMIT 100"
    found = keys(
        db,
        f"""SELECT id FROM {index} WHERE id IN {tuple(chosen)}
            ORDER BY HYBRID ({branch}, {branch}) LIMIT 100 WITH (reranker = 'rrf')""",
    )
    assert sorted(found) == list(chosen)
    assert found[0] == max(chosen, key=lambda key: VECTORS[key] @ VECTORS[0])


@pytest.mark.parametrize("index", INDEXES)
def test_a_large_limit_finds_every_row(db, index):
    search = f"SELECT id FROM {index} ORDER BY v <#> {VECTORS[0].tolist()} LIMIT 5000"
    assert sorted(keys(db, search)) == list(range(5000))


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("NOT i > 2", [1]),
        ("NOT f > 2", [0]),
        ("i NOT IN (1, 5)", [0, 2]),
        ("f NOT IN (1, 5)", [1, 2]),
    ],
)
def test_true_is_no_number_to_the_engine_or_the_companion(db, condition, expected):
    assert keys(db, f"SELECT id FROM mixed WHERE {condition}") == expected
    assert keys(db, f"SELECT id FROM mixed WHERE {condition} OR id + 0 < 0") == expected


@pytest.mark.parametrize(
    ("condition", "expected"),
    [("i = 1", [1]), ("f = 1", [0]), ("f > 0", [0, 2]), ("t LIKE '%e%e%#%' OR i = 7", [1])],
)
def test_conditions_on_dynamic_keys(db, condition, expected):
    assert keys(db, f"SELECT id FROM mixed WHERE {condition}") == expected
