"""Milvus 2.3.5, the whole standalone server, from the package that scripts/test-server installs."""

import lzma
import os
import platform
import resource
import runpy
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

PORT = 19530
START_SECONDS = 240
_HEALTH_PORT = 9091
_X86_ROOT = "/usr/x86_64-linux-gnu"
_SETTINGS = {
    "authorization_enabled": True,
    "log.level": "warn",
    "proxy.http.enabled": "false",  # it cannot share its port with TLS
    # These only let a collection's properties set a rate. No rate is limited until then.
    "quotaAndLimits.dml.enabled": "true",
    "quotaAndLimits.dql.enabled": "true",
    "quotaAndLimits.quotaCenterCollectInterval": 1,
}


class MilvusServer:
    """A server whose data outlasts a restart. Its output is in `log`."""

    def __init__(self, folder):
        links = subprocess.check_output(["ip", "-brief", "link", "show", "up"], text=True)
        assert len(links.splitlines()) == 1, "it would be open to the network: use make test-server"
        self.folder, self.log = folder, folder / "output.log"
        self._home = Path(os.environ["PGMILVUS_TEST_SERVER_HOME"])
        self._process = None

    def start(self, **settings):
        """`settings` are variables of the package's template, or dotted keys of milvus.yaml."""
        self.launch(**settings)
        self.wait_until_healthy()

    def launch(self, **settings):
        package = runpy.run_path(self._home / "milvus/__init__.py")
        config = package["MilvusServerConfig"](data_dir=str(self.folder))
        for name, value in (_SETTINGS | settings).items():
            config.set(name, value)
        config.resolve_storage()
        config.write_config()
        variables = {
            "DEPLOY_MODE": "STANDALONE",
            "METRICS_PORT": str(_HEALTH_PORT),
            "QUERYCOORD_UPDATENEXTTARGETINTERVAL": "1",  # or each load waits up to ten seconds
            "MILVUS_RUN_DIR": str(self.folder / "run"),
        }
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                [*_command(self._programs()), "run", "standalone"],
                cwd=self.folder,
                env=os.environ | variables,
                stdout=log,
                stderr=log,
            )
        resource.prlimit(self._process.pid, resource.RLIMIT_CORE, (0, 0))

    def wait_until_healthy(self):
        deadline, direct = time.monotonic() + START_SECONDS, build_opener(ProxyHandler({}))
        while self._process.poll() is None and time.monotonic() < deadline:
            with (
                suppress(OSError),
                direct.open(f"http://127.0.0.1:{_HEALTH_PORT}/healthz", None, 5),
            ):
                return
            time.sleep(0.5)
        raise RuntimeError(f"Milvus did not start: see {self.log}")

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def _programs(self):
        """The folder of the program and its libraries, which the package holds compressed."""
        programs = self._home / "programs"
        if not programs.exists():
            (partial := self._home / "unpacking").mkdir(exist_ok=True)
            for packed in self._home.glob("milvus/data/bin/*.lzma"):
                with lzma.open(packed) as source, (partial / packed.stem).open("wb") as target:
                    shutil.copyfileobj(source, target)
            (partial / "milvus").chmod(0o755)
            partial.rename(programs)
        return programs


def _command(programs):
    # It ends with the tests, however they end.
    tied = ["setpriv", "--pdeathsig", "KILL", "env"]
    if platform.machine() == "x86_64":
        return [*tied, f"LD_LIBRARY_PATH={programs}", programs / "milvus"]
    # Under emulation it crashes on several cores, and on the signals by which Go preempts.
    core = str(min(os.sched_getaffinity(0)))
    return [
        *(*tied, "GODEBUG=asyncpreemptoff=1", "taskset", "--cpu-list", core),
        *("qemu-x86_64-static", "-cpu", "Haswell", "-L", _X86_ROOT),
        *("-E", f"LD_LIBRARY_PATH={programs}:{_X86_ROOT}/lib", programs / "milvus"),
    ]
