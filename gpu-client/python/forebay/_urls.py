"""URLs of the form forebay://VOLUME/NAME, and the clients that serve them for callers who bring none."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

from . import _native
from ._client import Client, attach
from ._connection import find_service
from ._tensors import device_name

SCHEME = "forebay://"
# One for each service, tenant and device, since attaching to a GPU compiles kernels.
_CLIENTS: dict[tuple[Any, ...], Client] = {}


def split(url: object) -> tuple[str, str]:
    """The volume and the name."""
    volume, _, name = str(url).removeprefix(SCHEME).rstrip("/").partition("/")
    if not (str(url).startswith(SCHEME) and volume and name):
        raise ValueError(f"expected a URL of the form {SCHEME}VOLUME/NAME, not {url!r}")
    return volume, name


@contextlib.contextmanager
def borrow_client(
    own: Client | None,
    gpu: int | None = None,
    control: str | os.PathLike[str] | None = None,
    tenant: str | None = None,
    tls: Sequence[Any] | None = None,
) -> Iterator[Client]:
    """Gives `own`, or else one that the process shares. A failure may have ended that, so it is then replaced."""
    if own is not None:
        yield own
        return
    control, tenant = find_service(control, tenant)
    files: Any = tls and tuple(tls)
    key = (control, tenant, files, gpu)
    client = _CLIENTS.get(key) or _CLIENTS.setdefault(key, attach(control, tenant, device=device_name(gpu), tls=files))
    try:
        yield client
    except _native.Error:
        _CLIENTS.pop(key, None)
        raise


def drop_if_ended(own: Client | None, volume: str, gpu: int | None = None) -> None:
    """A shared client may have ended while it lay idle, as when its service was replaced. Only a call shows that."""
    if own is None and (*find_service(None, None), None, gpu) in _CLIENTS:
        with contextlib.suppress(_native.Error, FileNotFoundError), borrow_client(None, gpu) as client:
            _native.first_file(client._host.native, client._host.volume(volume), "any")
