"""`pgmilvus check --deep`, run as its users run it."""

import os
import re
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass

from tests.support.proxy import PGMILVUS

_VERDICT = re.compile(r"^(\w+): (holds|differs|not in this release)", re.MULTILINE)


@dataclass
class Report:
    status: int
    output: str
    errors: str

    @property
    def verdicts(self):
        return dict(_VERDICT.findall(self.output))


@contextmanager
def checking(milvus, *areas, flags=(), **settings):
    """The running command. `settings` become variables, as for `start_proxy`."""
    variables = {f"PGMILVUS_{name.upper()}": str(value) for name, value in settings.items()}
    command = [*PGMILVUS, "check", "--deep", "--milvus", str(milvus), *flags]
    command += [f"--area={each}" for each in areas]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | variables, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def report_of(process):
    output, errors = process.communicate()
    return Report(process.returncode, output, errors)


def deep_check(*arguments, **options):
    with checking(*arguments, **options) as process:
        return report_of(process)
