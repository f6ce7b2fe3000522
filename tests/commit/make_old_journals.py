"""Made old_journals.tar.xz: a data folder whose commits a kill has interrupted, in format 1.

Later releases must finish them, so never make it again. A new format gets an archive of its own:
`python -m tests.commit.make_old_journals ARCHIVE`.
"""

import json
import shutil
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

from proxy.commit.steps import Step
from proxy.config import JOURNALS
from tests.commit.test_crashes import KINDS
from tests.support.crashes import Case, running_rig


def step_fields():
    return {each.__name__: list(each.__struct_fields__) for each in Step.__subclasses__()}


def make(folder, kept):
    with running_rig(folder, milvus_only_writer=True) as rig:
        cases = []
        for kind in (each for each in KINDS if "long" not in each.name):
            writes = [each for each in rig.points(kind) if each.is_after]
            cases += [Case(kind, each) for each in {writes[0], writes[-2:][0]}]
        rig.begin(cases)
        rig.kill_proxy()
        shutil.copytree(folder / "engine", kept / "data")
        shutil.copytree(rig.journals[0].parent, kept / "data" / JOURNALS)
        rig.start_proxy()
        rig.judge(cases)
    reads = [
        (case.database, sql.replace("@", case.trail.prefix), result[2])
        for case in cases
        for sql, result in zip(
            case.kind.reads,
            (case.kind.after if case.is_written else case.kind.before)[1],
            strict=True,
        )
    ]
    (kept / "expected.json").write_text(json.dumps({"steps": step_fields(), "reads": reads}))


if __name__ == "__main__":
    with TemporaryDirectory() as work, TemporaryDirectory() as result:
        make(Path(work), Path(result))
        with tarfile.open(sys.argv[1], "w:xz") as archive:
            archive.add(result, ".")
