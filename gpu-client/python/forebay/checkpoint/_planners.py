"""What the writer and the reader may assume of a planner."""

from __future__ import annotations

from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.planner import LoadPlanner, SavePlanner

_SAVE_HOOKS = ("resolve_data", "lookup_object", "transform_object")
_LOAD_HOOKS = ("resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor")


def may_reuse_tensors(planner: SavePlanner | LoadPlanner) -> bool:
    """One with hooks of its own may pass all items through one buffer, so each must finish before the next begins."""
    is_saving = isinstance(planner, SavePlanner)
    default, hooks = (DefaultSavePlanner, _SAVE_HOOKS) if is_saving else (DefaultLoadPlanner, _LOAD_HOOKS)
    return any(getattr(type(planner), hook, None) is not getattr(default, hook) for hook in hooks)
