"""The two plug-ins, as LMCache's own storage manager and L2 adapter load and call them."""

import asyncio
import contextlib
import select
import time

import pytest
import torch
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.event_manager import EventManager
from lmcache.inprocess.v1.metadata import LMCacheMetadata
from lmcache.inprocess.v1.storage_backend.storage_manager import StorageManager
from lmcache.utils import CacheEngineKey
from lmcache.v1.distributed.api import ObjectKey
from lmcache.v1.distributed.l2_adapters.factory import create_l2_adapter_from_registry
from lmcache.v1.distributed.l2_adapters.native_plugin_l2_adapter import NativePluginL2AdapterConfig
from lmcache.v1.memory_allocators.tensor_memory_allocator import TensorMemoryAllocator

from forebay.lmcache import Connector

METADATA = LMCacheMetadata("m", 1, 1, 0, 0, torch.bfloat16, (4, 2, 16, 2, 32), chunk_size=16, role="worker")


@contextlib.contextmanager
def storage(**settings):
    plugin = {"module_path": "forebay.lmcache", "class_name": "Backend", "volume": "kv", "namespace": "v1"} | settings
    extra = {f"storage_plugin.forebay.{name}": value for name, value in plugin.items()}
    config = LMCacheEngineConfig.from_defaults(
        chunk_size=16, local_cpu=False, max_local_cpu_size=0.01, storage_plugins=["forebay"], extra_config=extra
    )
    with contextlib.closing(StorageManager(config, METADATA, EventManager())) as manager:
        yield manager


def keys(*numbers):
    return [CacheEngineKey("m", 1, 0, number, torch.bfloat16) for number in numbers]


def put(manager, numbers):
    chunks = [manager.allocate(METADATA.get_shapes(), METADATA.get_dtypes()) for _ in numbers]
    contents = [chunk.tensor.normal_().clone() for chunk in chunks]
    manager.batched_put(keys(*numbers), chunks)
    while any(map(manager.storage_backends["forebay"].exists_in_put_tasks, keys(*numbers))):
        time.sleep(0.002)
    return contents


def take(chunks):
    contents = [chunk and chunk.tensor.clone() for chunk in chunks]
    for chunk in filter(None, chunks):
        chunk.ref_count_down()
    return contents


def test_a_second_lmcache_finds_the_chunks_of_the_first(service):
    with storage() as first:
        contents = put(first, [1, 2, 3])
    with storage(namespace="v2") as other:
        assert other.batched_contains(keys(1))[0] == 0
    with storage() as second:
        assert second.batched_contains(keys(1, 2, 9, 3), pin=True) == (2, {"forebay": keys(1, 2)})
        found = take(second.batched_get(keys(1, 9, 3), "forebay"))
        assert found[1] is None
        assert torch.equal(torch.stack(found[::2]), torch.stack(contents[::2]))
        backend = second.storage_backends["forebay"]
        assert asyncio.run(backend.batched_async_contains("r", keys(2, 9))) == 1
        [chunk] = take(asyncio.run(backend.batched_get_non_blocking("r", keys(2, 9, 3))))
        assert torch.equal(chunk, contents[1])
        assert second.allocator_backend.memory_allocator.pin_allocator.num_active_allocations == 0


def test_a_dead_service_gives_lmcache_misses(service):
    with storage(timeout=1) as manager:
        while not manager.contains(keys(1)[0]):
            put(manager, [1])
        service.kill()
        assert manager.batched_get(keys(1), "forebay") == [None]
        put(manager, [2])
        assert manager.batched_contains(keys(1, 2))[0] == 0


def finish(descriptor, poll):
    while (result := poll()) is None:
        select.select([descriptor], [], [], 0.01)
    return result


def test_the_l2_adapter_stores_finds_and_loads_chunks_of_any_size(service):
    parameters = {"volume": "kv", "namespace": "v1"}
    config = NativePluginL2AdapterConfig.from_dict(
        {"module_path": "forebay.lmcache", "class_name": "Connector", "adapter_params": parameters}
    )
    allocator = TensorMemoryAllocator(torch.zeros(1 << 20, dtype=torch.uint8))
    names = [ObjectKey(bytes([number]) * 32, "m", 0) for number in range(4)]
    sources, targets = (
        [allocator.allocate(torch.Size([size]), torch.float32) for size in (999, 999, 999, 5000)] for _ in "st"
    )
    for chunk in sources:
        chunk.tensor.normal_()
    with contextlib.closing(create_l2_adapter_from_registry(config)) as adapter:
        task = adapter.submit_store_task([names[0], *names[2:]], [sources[0], *sources[2:]])
        assert finish(
            adapter.get_store_event_fd(), lambda: adapter.pop_completed_store_tasks().get(task)
        ).is_successful()
    with contextlib.closing(create_l2_adapter_from_registry(config)) as adapter:
        task = adapter.submit_lookup_and_lock_task(names, {})
        found = finish(adapter.get_lookup_and_lock_event_fd(), lambda: adapter.query_lookup_and_lock_result(task))
        task = adapter.submit_load_task(names, targets)
        loaded = finish(adapter.get_load_event_fd(), lambda: adapter.query_load_result(task))
    expected = [True, False, True, True]
    assert [[bitmap.test(position) for position in range(4)] for bitmap in (found, loaded)] == [expected] * 2
    assert [
        torch.equal(source.tensor, target.tensor) for source, target in zip(sources, targets, strict=True)
    ] == expected


def test_the_weights_must_be_named():
    with pytest.raises(ValueError, match='needs "namespace"'):
        Connector(volume="kv")
