"""Services and clients. A test that takes `device` runs on the CPU, and on a GPU where there is one.

FOREBAY_REQUIRE_GPU=1 makes a missing GPU a failure.
"""

import os
import sys

import pytest
import torch

import forebay
from forebay import _urls
from service_process import ServiceProcess

VOLUMES = {"data": "32MiB", "files": "64MiB", "small": "1MiB"}


def _gpu():
    if not torch.cuda.is_available() and not os.environ.get("FOREBAY_REQUIRE_GPU"):
        pytest.skip("the Python tests on a GPU, since PyTorch finds none")
    return "cuda:0"


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return "cpu" if request.param == "cpu" else _gpu()


@pytest.fixture
def gpu():
    return _gpu()


@pytest.fixture(scope="session")
def shared_service():
    with forebay.loopback(VOLUMES, cores=min(4, len(os.sched_getaffinity(0)) // 2 or 1)) as service:
        yield service


@pytest.fixture(scope="module", autouse=True)
def no_clients_left():
    """Those that URLs have made would keep the shared service polling for the rest of the run."""
    yield
    _urls._CLIENTS.clear()


@pytest.fixture
def service(shared_service):
    """Its volumes are blank."""
    with shared_service.attach(device="cpu") as client:
        for name in VOLUMES:
            client.erase_volume(name)
    return shared_service


@pytest.fixture
def client(service, device):
    with service.attach(device=device) as client:
        assert client.device == device
        yield client


class Daemon(ServiceProcess):
    """A service with the encrypted volume "data" in a file, and a volume "lent" that can only be read."""

    def __init__(self, folder):
        super().__init__([sys.executable, "-m", "forebay"], folder)
        (folder / "key").touch(0o600)
        (folder / "key").write_text(os.urandom(64).hex())
        volumes = (("data", "t", "file:data.img", "[]"), ("lent", "other", "ram:", "['t']"))
        tables = (
            f"[volumes.{name}]\ntenant = '{owner}'\nbackend = '{backend}'\nreaders = {readers}\n"
            "size = '8MiB'\nkey = 'file:key'\n"
            for name, owner, backend, readers in volumes
        )
        (folder / "volumes.toml").write_text("[tenants.t]\n[tenants.other]\n" + "".join(tables))
        self.start()

    def start(self, *more_flags):
        self.serve("--apply", "volumes.toml", *more_flags)

    def attach(self, **options):
        return forebay.attach(self.control, "t", **options)

    def counter(self, name):
        return int(self.volume_status("data")["counters"][name])

    def limit(self, line):
        (path := self.folder / "limited.toml").write_text(
            (self.folder / "volumes.toml").read_text().replace("[tenants.t]\n", f"[tenants.t]\n{line}\n")
        )
        self.run("apply", path)


@pytest.fixture
def daemon(tmp_path_factory):
    daemon = Daemon(tmp_path_factory.mktemp("d"))
    yield daemon
    daemon.kill()


@pytest.fixture
def noise():
    """Makes seeded random bytes."""
    generator = torch.Generator().manual_seed(1)
    return lambda *shape: torch.randint(256, shape, dtype=torch.uint8, generator=generator)


def pytest_terminal_summary(terminalreporter):
    for reason in {report.longrepr[2] for report in terminalreporter.stats.get("skipped", ())}:
        terminalreporter.write_line(f"skipped: {reason.removeprefix('Skipped: ')}")
