"""`pgmilvus check --deep`, as an operator would run it."""

import os
import subprocess

from tests.support.engine import TOKEN, collections
from tests.support.proxy import PGMILVUS


def test_nothing_differs_and_nothing_is_left(milvus_uri, sdk):
    before = set(collections(sdk))
    settings = {"PGMILVUS_MILVUS_TOKEN": TOKEN, "PGMILVUS_PASSWORD": "unused"}
    command = [*PGMILVUS, "check", "--deep", "--milvus", milvus_uri]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert "holds" in done.stdout
    assert set(collections(sdk)) == before
