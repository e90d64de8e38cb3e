"""The snapshot of an asynchronous save, for GPUs that have the memory to spare."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.distributed.checkpoint.staging import AsyncStager
from torch.utils._pytree import tree_leaves


class DeviceStager(AsyncStager):
    """For `async_save`. It copies each tensor on its own device, where PyTorch's stagers copy it to the host."""

    _synchronize_after_execute = False

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        tensors = {id(leaf): leaf for leaf in tree_leaves(state_dict) if isinstance(leaf, torch.Tensor)}
        # deepcopy itself would copy all the storage behind a view, and refuses results that autograd has recorded.
        staged = copy.deepcopy(state_dict, {key: tensor.detach().clone() for key, tensor in tensors.items()})
        # The thread that saves does not know this thread's streams.
        for device in {tensor.device for tensor in tensors.values()}:
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()
        return staged

    def synchronize_staging(self) -> None:
        """`stage` has finished when it returns."""

    def close(self) -> None:
        """It holds nothing between two saves."""
