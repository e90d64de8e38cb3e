"""The service for the engines' tests, and settings that keep each engine on this machine."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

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


@pytest.fixture
def hosts(tmp_path_factory):
    """The cache "kv" of the services `first` and `second` lies on the service `node`."""
    nqns = [f"nqn.2026-12.com.example:{name}" for name in ("first", "second")]
    cache = "[volumes.kv]\ntenant = 'serve'\nkind = 'cache'\n"
    key = tmp_path_factory.mktemp("k") / "key"
    key.touch(0o600)
    key.write_text(os.urandom(64).hex())
    with contextlib.ExitStack() as services:

        def serve(document, *flags):
            service = ServiceProcess([sys.executable, "-m", "forebay"], tmp_path_factory.mktemp("s"))
            services.callback(service.kill)
            (service.folder / "volumes.toml").write_text(document)
            service.serve("--apply", "volumes.toml", *flags)
            return service

        node = serve(
            f"listeners = ['nvme+tcp://127.0.0.1:0']\n[tenants.serve]\nhosts = {nqns}\n"
            f"{cache}backend = 'ram:'\nsize = '16MiB'\ncipher = 'none'\n"
        )
        backend = f"nvme+tcp://{node.json('status')['listeners'][0]['bound']}/nqn.2026-12.io.forebay:serve/1"
        document = f"[tenants.serve]\n{cache}backend = '{backend}'\nkey = 'file:{key}'\n"
        first, second = (serve(document, f"--host-nqn={nqn}") for nqn in nqns)
        while any(service.volume_status("kv")["state"] != "online" for service in (first, second)):
            time.sleep(0.05)
        yield SimpleNamespace(node=node, first=first, second=second)


def pytest_terminal_summary(terminalreporter):
    """In the form that tests/run collects."""
    skips = terminalreporter.stats.get("skipped", ())
    for line in {skip.longrepr[2].replace("Skipped", "skipped", 1) for skip in skips}:
        terminalreporter.write_line(line)
