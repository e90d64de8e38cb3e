"""`--load-format forebay`: streams a model's safetensors from a volume into each worker, on its main thread."""

from __future__ import annotations

import copy
import re
import time
from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.platforms import current_platform

from .._client import attach
from .._engines import require_version
from .._native import Error

_WHERE = "--model-loader-extra-config"
_ATTACH_SETTINGS = ("control", "tenant", "tls", "path", "nic")
_SETTINGS = ("weights", "variant", *_ATTACH_SETTINGS)


def _parse_url(url: object) -> tuple[str, str]:
    if not (found := isinstance(url, str) and re.fullmatch(r"forebay://([^/]+)/(.+?)/?", url)):
        raise ValueError(f'{_WHERE} needs "weights", as in "forebay://VOLUME/FOLDER", not {url!r}')
    return found[1], found[2]


class ForebayLoader(DefaultModelLoader):
    """The weights of any other model than the one served, such as a draft model, load as they do by default."""

    def __init__(self, load_config: Any) -> None:
        require_version("vllm")
        self._given = dict(load_config.model_loader_extra_config)
        if unknown := sorted(self._given.keys() - _SETTINGS):
            raise ValueError(f"Forebay has no setting {unknown[0]!r} in {_WHERE}; it has {', '.join(_SETTINGS)}")
        _parse_url(self._given.get("weights"))
        default = copy.copy(load_config)
        default.load_format, default.model_loader_extra_config = "auto", {}
        super().__init__(default)
        self._served: str | None = None
        # vLLM logs the time of a load from this.
        self.counter_before_loading_weights = time.perf_counter()

    def download_model(self, model_config: Any) -> None:
        """The volume has the weights already."""

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        drafts = vllm_config.speculative_config
        self._served = (drafts.target_model_config if drafts else vllm_config.model_config).model
        return super().load_model(vllm_config=vllm_config, model_config=model_config, prefix=prefix)

    def reload_model(self, *arguments: Any, **options: Any) -> None:
        """vLLM reuses a loader that overrides this, so a reload from another path still knows what was served."""
        super().reload_model(*arguments, **options)

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, torch.Tensor]]:
        is_url = source.model_or_path.startswith("forebay://")
        if not is_url and self._served not in (None, source.model_or_path):
            yield from super()._get_weights_iterator(source)
            return
        from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight

        volume, name = _parse_url(source.model_or_path if is_url else self._given["weights"])
        name = f"{name}/{source.subfolder}" if source.subfolder else name
        options = {option: self._given[option] for option in _ATTACH_SETTINGS if option in self._given}
        with attach(device=None if current_platform.is_cuda() else "cpu", **options) as client:
            try:
                file = client.safe_open(volume, name, variant=self._given.get("variant"))
            except FileNotFoundError as error:
                raise Error(
                    f"{error}; store the model with `forebay files put {volume} FOLDER --name {name}`"
                ) from None
            with file:
                keys = [key for key in file.offset_keys() if not should_skip_weight(key, self.local_expert_ids)]
                for key, tensor in file.tensors(keys):
                    yield source.prefix + key, tensor
