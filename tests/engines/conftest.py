"""The service for the engines' tests, and settings that keep each engine on this machine."""

import os
import signal
import sys
from pathlib import Path

import pytest

from service_process import ServiceProcess

CPU_PLATFORM = str(Path(__file__).parent / "cpu")
sys.path.insert(0, CPU_PLATFORM)
os.environ.update(
    PYTHONPATH=os.pathsep.join(filter(None, [CPU_PLATFORM, os.environ.get("PYTHONPATH")])),
    # Without an address, vLLM finds its own by connecting a socket to a public one.
    VLLM_HOST_IP="127.0.0.1",
    MASTER_ADDR="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    LMCACHE_TRACK_USAGE="false",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
)


class Service(ServiceProcess):
    """The tenant "serve" has the caches "kv" and "small", and the volume "models" for files."""

    def __init__(self, folder):
        super().__init__([sys.executable, "-m", "forebay"], folder)
        (folder / "key").touch(0o600)
        (folder / "key").write_text(os.urandom(64).hex())
        self.start()

    def describe(self, limit=""):
        volumes = (("kv", "cache", "64MiB"), ("small", "cache", "1MiB"), ("models", "objects", "64MiB"))
        tables = (
            f"[volumes.{name}]\ntenant = 'serve'\nkind = '{kind}'\nsize = '{size}'\n"
            f"backend = 'file:{name}.img'\nkey = 'file:key'\n"
            for name, kind, size in volumes
        )
        (self.folder / "volumes.toml").write_text(f"[tenants.serve]\n{limit}\n" + "".join(tables))

    def start(self):
        self.describe()
        self.serve("--apply", "volumes.toml")

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)


@pytest.fixture
def service(tmp_path_factory, monkeypatch):
    service = Service(tmp_path_factory.mktemp("s"))
    monkeypatch.setenv("FOREBAY_CONTROL", service.control)
    monkeypatch.setenv("FOREBAY_TENANT", "serve")
    yield service
    service.kill()


def pytest_terminal_summary(terminalreporter):
    """In the form that tests/run collects."""
    skips = terminalreporter.stats.get("skipped", ())
    for line in {skip.longrepr[2].replace("Skipped", "skipped", 1) for skip in skips}:
        terminalreporter.write_line(line)
