"""Makes old_folder.tar.gz: `python tests/engine/make_old_folder.py CHECKOUT`.

CHECKOUT is a checkout of commit 8787eac, the last to run on Milvus Lite's own reads. That release
writes a folder through SQL, and is killed while its last writes are only in the log. The archive
holds the folder, and in answers.json what that release answered just before the kill.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

ARCHIVE = Path(__file__).with_name("old_folder.tar.gz")

# A first run, which stops cleanly and so flushes.
FLUSHED = r"""
CREATE TABLE kinds (
    id int PRIMARY KEY, flag boolean, tiny tinyint, small smallint, whole integer DEFAULT 7,
    big bigint, single real, precise double precision, words text NOT NULL DEFAULT 'none',
    short varchar(4), token uuid, doc jsonb, moment timestamptz, flags boolean[], wholes int[],
    bigs bigint[], singles real[], precises double precision[], tags text[], dense vector(3),
    weights sparsevec(10), loose sparsevec
);
COMMENT ON TABLE kinds IS 'One of each';
INSERT INTO kinds VALUES
    (1, true, -128, -32768, -2147483648, -9223372036854775808, 0.1, 1e300, E'a "b"\\\n', '日本語字',
     'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', '{"a": [1, 2.5, null], "b": {"c": "é"}}',
     '2024-02-29 12:34:56.789012+00', '{t,f}', '{1,-2}', '{9007199254740993}', '{0.5}', '{0.1}',
     '{x,"y z",日本}', '[1,0,0]', '{1:0.5,10:2}/10', '{"7": 1.5}'),
    (2, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '', NULL, NULL, NULL, NULL, NULL, NULL, NULL,
     NULL, NULL, NULL, '[0,2,0]', '{1:1}/10', '{"0": 1}');
INSERT INTO kinds (id, single, precise, short, doc, tags, dense, weights, loose) VALUES
    (3, 'NaN', 'NaN', '😀😀😀😀', '"123"', '{}', '[0,0,3]', '{2:1}/10', '{"1": 1}'),
    (4, 'Infinity', '-Infinity', 'éééé', '123', NULL, '[1,1,0]', '{1:3}/10', '{"1": 2}'),
    (5, 1, 2, 'abcd', 'true', NULL, '[1,1,1]', '{3:1}/10', '{"1": 3}'),
    (6, 1, 2, '', 'null', NULL, '[2,1,1]', '{3:2}/10', '{"1": 4}');
CREATE INDEX near ON kinds USING hnsw (dense vector_l2_ops) WITH (m = 8);
CREATE INDEX by_whole ON kinds (whole);

CREATE TABLE notes (
    id bigserial PRIMARY KEY, body text NOT NULL, hits int DEFAULT 0, dense vector(2),
    words sparsevec GENERATED ALWAYS AS (bm25(body)) STORED
) WITH (enable_match = 'body');
INSERT INTO notes (body, dense)
SELECT 'filler note number ' || g, ('[1,' || g || ']')::vector FROM generate_series(1, 20) g;
INSERT INTO notes (body, dense) VALUES
    ('Zebra zebra ZEBRA', '[1,0]'), ('a long note that mentions a zebra only once', '[0,1]'),
    ('we don''t know 3.14 zebras', '[-1,0]');
FLUSH TABLE notes;
UPDATE notes SET hits = 1 WHERE id IN (1, 21);
DELETE FROM notes WHERE id IN (2, 3);
CREATE ALIAS jottings FOR notes;
CREATE VIEW zebras AS SELECT id, body FROM notes ORDER BY words <?> 'zebra' LIMIT 5;

CREATE TABLE custom (
    name varchar(8) PRIMARY KEY, body text NOT NULL,
    words sparsevec GENERATED ALWAYS AS (bm25(body,
        '{"tokenizer": "standard", "filter": [{"type": "stop", "stop_words": ["the"]}]}')) STORED
);
INSERT INTO custom (name, body)
VALUES ('a', 'The Quick fox'), ('日本語日本語日本', 'the slow FOX and the hen'), ('c', 'a hen');

CREATE TABLE parted (id int PRIMARY KEY, n int, dense vector(2)) WITH (enable_dynamic_field = true);
CREATE PARTITION east ON parted;
CREATE PARTITION west ON parted;
INSERT INTO parted PARTITION east (id, n, dense, color)
VALUES (1, 1, '[1,0]', '"red"'), (2, 2, '[1,1]', '"blue"');
INSERT INTO parted PARTITION west (id, n, dense, size)
VALUES (3, 3, '[0,1]', 5), (4, 4, '[1,2]', 6);
INSERT INTO parted (id, n, dense) VALUES (5, 5, '[2,1]');

CREATE TABLE hashed (id uuid PRIMARY KEY, tenant text NOT NULL, dense vector(2))
PARTITION BY HASH (tenant);
INSERT INTO hashed VALUES
    ('00000000-0000-0000-0000-000000000001', 'acme', '[1,0]'),
    ('00000000-0000-0000-0000-000000000002', 'zenith', '[0,1]'),
    ('00000000-0000-0000-0000-000000000003', 'acme', '[1,1]');

CREATE TABLE plain (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, label text);
INSERT INTO plain (label) VALUES ('one'), ('two'), ('three');
CREATE TABLE vacant (id int PRIMARY KEY, dense vector(2));
CREATE DATABASE second
"""

# A second run, which is killed.
LOGGED = r"""
INSERT INTO kinds (id, single, precise, short, doc, moment, tags, dense, weights, loose) VALUES
    (7, 'NaN', 'Infinity', '한국어말', '"text"', '1969-07-20 20:17:40+00', '{é}', '[3,0,0]',
     '{1:4}/10', '{"2": 1}'),
    (8, 1, 2, 'x', '1.5', NULL, NULL, '[0,3,1]', '{4:1}/10', '{"2": 2}');
UPDATE kinds SET whole = 50 WHERE id = 5;
INSERT INTO notes (body, dense) VALUES ('okapi okapi zebra', '[1,-1]');
UPDATE notes SET body = 'an okapi among the filler', hits = 2 WHERE id = 4;
DELETE FROM notes WHERE id IN (1, 5);
INSERT INTO custom (name, body) VALUES ('d', 'QUICK quick hen');
DELETE FROM custom WHERE name = 'c';
UPDATE parted SET n = 20, color = '"green"' WHERE id = 2;
DELETE FROM parted WHERE id = 3;
INSERT INTO parted PARTITION east (id, n, dense) VALUES (3, 30, '[3,1]');
DELETE FROM parted WHERE id = 5;
INSERT INTO hashed VALUES ('00000000-0000-0000-0000-000000000004', 'acme', '[2,1]');
UPDATE plain SET label = NULL WHERE id = 2;
DELETE FROM plain WHERE id = 3
"""
LOGGED_IN_SECOND = """
CREATE TABLE notes (id serial PRIMARY KEY, body text, dense vector(2));
INSERT INTO notes (body, dense) VALUES ('elsewhere', '[1,2]'), ('gone', '[2,1]');
DELETE FROM notes WHERE body = 'gone'
"""

QUESTIONS = {
    "default": [
        *(
            f"SELECT * FROM {table} ORDER BY 1"
            for table in ("kinds", "notes", "jottings", "custom", "hashed", "plain", "vacant")
        ),
        "SELECT id, n, dense, color, size FROM parted ORDER BY id",
        "SELECT id FROM parted PARTITION east ORDER BY id",
        "SELECT id FROM parted PARTITION west ORDER BY id",
        "SELECT id FROM hashed WHERE tenant = 'acme' ORDER BY id",
        "SELECT id FROM kinds WHERE whole = 7 ORDER BY id",
        "SELECT id FROM kinds WHERE single > 0.5 ORDER BY id",
        "SELECT id FROM kinds WHERE short = '😀😀😀😀'",
        "SELECT id FROM kinds WHERE moment < '2000-01-01'",
        "SELECT id FROM kinds WHERE tags @> '{日本}'",
        "SELECT id FROM kinds ORDER BY dense <-> '[1,0.25,0]' LIMIT 4",
        "SELECT id, score FROM kinds ORDER BY weights <#> '{1:1}/10' LIMIT 8",
        "SELECT * FROM zebras ORDER BY id",
        "SELECT count(*) FROM notes",
        "SELECT obj_description('kinds'::regclass)",
        "SELECT indexname FROM pg_indexes WHERE tablename = 'kinds' ORDER BY 1",
        "SELECT table_name, column_name, udt_name, is_nullable, character_maximum_length"
        " FROM information_schema.columns WHERE table_schema = 'public' ORDER BY 1, 2",
    ],
    "second": ["SELECT * FROM notes"],
}


def answer(db, sql):
    """The rows, in PostgreSQL's text form."""
    result = db.execute(sql).pgresult
    cells = [[result.get_value(r, c) for c in range(result.nfields)] for r in range(result.ntuples)]
    return [[None if cell is None else cell.decode() for cell in row] for row in cells]


def _connect(port, database):
    return psycopg.connect(f"postgresql://tester@127.0.0.1:{port}/{database}", autocommit=True)


def _run(port, database, script):
    with _connect(port, database) as db:
        for statement in script.split(";\n"):
            db.execute(statement)


@contextmanager
def _serving(checkout, folder):
    command = [sys.executable, "-m", "proxy", "serve", "--milvus", str(folder), "--port", "0"]
    variables = os.environ | {"PYTHONPATH": str(checkout)}
    with subprocess.Popen(
        command, cwd=checkout, env=variables, stdout=subprocess.PIPE, text=True
    ) as proxy:
        try:
            yield proxy, int(re.search(r" -p (\d+)", proxy.stdout.readline())[1])
        finally:
            proxy.terminate()


def _kill(proxy):
    """The engine goes first, or it would flush. A stopped proxy cannot start another."""
    proxy.send_signal(signal.SIGSTOP)
    lists = [each.read_text() for each in Path(f"/proc/{proxy.pid}/task").glob("*/children")]
    pids = " ".join(lists).split()
    engines = [pid for pid in pids if "proxy.lite" in Path(f"/proc/{pid}/cmdline").read_text()]
    for pid in engines:
        os.kill(int(pid), signal.SIGKILL)
    proxy.kill()
    assert engines, "this checkout is not of 8787eac"


def _anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(checkout):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "folder")
        with _serving(checkout, folder) as (_, port):
            _run(port, "default", FLUSHED)
        with _serving(checkout, folder) as (proxy, port):
            _run(port, "default", LOGGED)
            _run(port, "second", LOGGED_IN_SECOND)
            answers = {}
            for database, questions in QUESTIONS.items():
                with _connect(port, database) as db:
                    answers[database] = {sql: answer(db, sql) for sql in questions}
            _kill(proxy)
        Path(scratch, "answers.json").write_text(json.dumps(answers))
        for file in filter(Path.is_file, folder.rglob("*")):
            assert scratch.encode() not in file.read_bytes(), f"{file} holds its own path"
        with tarfile.open(ARCHIVE, "w:gz") as archive:
            for name in "folder", "answers.json":
                archive.add(Path(scratch, name), name, filter=_anonymous)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
