"""The code under all the plug-ins, with no engine. Its transfers also run on a GPU where there is one.

FOREBAY_REQUIRE_GPU=1 makes a missing GPU a failure.
"""

import os
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import forebay
from forebay._engines import Settings
from forebay._fingerprint import fingerprint
from forebay._offload import Blocks, Offload, Space
from forebay._transfers import Transfers

PAGES, LAYERS, PAGE_BYTES = 96, 3, 65_536
SPACE = Space("model", "layout", LAYERS * PAGE_BYTES)


@pytest.fixture(params=["cpu", "cuda:0"])
def device(request):
    if request.param != "cpu" and not (torch.cuda.is_available() or os.environ.get("FOREBAY_REQUIRE_GPU")):
        pytest.skip("the connector's transfers on CUDA streams, since PyTorch finds no GPU")
    return request.param


class Paged:
    """A KV cache whose layers share a pool, and its transfers."""

    def __init__(self, device, timeout):
        generator = torch.Generator().manual_seed(1)
        self.pool = torch.randint(256, (PAGES, LAYERS, PAGE_BYTES), dtype=torch.uint8, generator=generator).to(device)
        self.layers = list(self.pool.unbind(1))
        self.transfers = Transfers(Settings("kv", timeout=timeout), self.layers, [SPACE])

    def blocks(self, names, pages):
        addresses = np.array([[layer[page].data_ptr() for layer in self.layers] for page in pages])
        hashes = [b"%d" % name for name in names]
        return [Blocks(SPACE, hashes, addresses, np.full(LAYERS, PAGE_BYTES), self.transfers.memories)]

    def store(self, names, pages):
        return self.transfers.store(self.blocks(names, pages))

    def load(self, names, pages):
        return self.transfers.load(self.blocks(names, pages))


@pytest.fixture
def make_paged(service, device):
    made = []

    def make(timeout=300):
        made.append(Paged(device, timeout))
        return made[-1]

    yield make
    for paged in made:
        paged.transfers.close()


def outcome(transfer):
    while (has_moved := transfer.outcome()) is None:
        time.sleep(0.002)
    return has_moved


def test_transfers_follow_the_engines_work_and_touch_only_their_pages(make_paged, device):
    paged = make_paged()
    expected = paged.pool.clone()
    expected[:48] += 1
    expected[48:] = expected[:48].flip(0)
    if device != "cpu":
        torch.cuda._sleep(200_000_000)
    paged.pool[:48] += 1
    # They take two launches.
    assert outcome(paged.store(range(48), range(48)))
    assert outcome(paged.load(range(48), range(95, 47, -1)))
    assert not outcome(paged.load([0, 99], [1, 2]))
    assert torch.equal(paged.pool, expected)


def test_a_store_whose_pages_are_reused_publishes_nothing(service, make_paged):
    paged = make_paged()
    assert outcome(paged.store([0], [0]))
    service.pause()
    stores = [paged.store([name], [name]) for name in (1, 2)]
    while not stores[0].future.running():
        time.sleep(0.002)
    paged.transfers.release(stores)
    service.resume()
    assert [outcome(store) for store in stores] == [False, False]
    assert [outcome(paged.load([name], [9])) for name in range(3)] == [True, False, False]


def test_a_load_that_has_failed_writes_nothing_later(service, make_paged):
    paged = make_paged(timeout=1)
    while not outcome(paged.store([1], [1])):
        time.sleep(0.1)
    service.pause()
    assert not outcome(paged.load([1], [2]))
    paged.pool[2] = 0
    service.resume()
    while not outcome(paged.load([1], [3])):
        time.sleep(0.1)
    assert torch.equal(paged.pool[3], paged.pool[1])
    assert not paged.pool[2].any()


def test_a_throttled_load_is_given_up(service, make_paged):
    assert outcome(make_paged().store(range(PAGES), range(PAGES)))
    paged = make_paged(timeout=0.5)
    service.describe("limit = { bandwidth = '4MiB' }")
    service.run("apply", "volumes.toml")
    paged.pool.zero_()
    assert not outcome(paged.load(range(PAGES), range(PAGES)))
    assert not paged.pool[-1].any()


def test_a_fingerprint_covers_every_byte_and_no_device(device):
    def of(tensor, name="w"):
        return fingerprint([(name, tensor)])

    weights = torch.randn(20_001, 3, dtype=torch.bfloat16)
    others = [weights.clone() for _ in range(3)]
    others[0][-1, -1] *= -1
    others[1][0, 1] *= -1
    others[2][[2, 4]] = weights[[4, 2]]
    digests = [of(it.to(device)) for it in (weights, weights.T, weights.view(torch.int16), weights[0, 1], *others)]
    assert len({*digests, of(weights, "v")}) == len(digests) + 1
    assert digests[0] == of(weights)
    freed = weights.to(device, copy=True)
    freed.untyped_storage().resize_(0)
    assert of(freed) == of(weights.to("meta"))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({}, 'needs "volume"'),
        ({"volume": "kv", "timeout": 0}, "must be 0.1 to 3600 s"),
        ({"volume": "kv", "namespace": 7}, "must be text"),
        ({"volume": "kv", "tenant": "nobody"}, "nobody"),
        ({"volume": "models"}, "objects|files"),
        ({"volume": "small"}, "no room for a block of 2097152 bytes"),
    ],
)
def test_wrong_settings_fail_at_the_start(service, given, words):
    with pytest.raises((ValueError, forebay.Error), match=words):
        Offload(Settings.parse(given, "the settings"), spaces=[Space("", "", 2 << 20)])


def test_importing_the_package_imports_no_engine():
    script = "import sys, forebay, forebay.vllm; assert not {'vllm', 'lmcache', 'sglang', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
