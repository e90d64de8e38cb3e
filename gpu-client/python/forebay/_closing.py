"""Closing where the program cannot catch a failure: after Ctrl-C, in a finalizer, and at the interpreter's exit."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable

from . import _native


def close_after_interrupt(close: Callable[[bool], None]) -> None:
    """The argument of `close` says to hurry. Its failure is logged, since it would replace the KeyboardInterrupt."""
    try:
        close(True)
    except (_native.Error, IndexError) as error:
        cause: BaseException | None = error
        while isinstance(cause, _native.Error | IndexError):
            logging.getLogger("forebay").error("%s", cause)
            cause = cause.__cause__ or cause.__context__


def close_unwatched(close: Callable[[bool], None]) -> None:
    """Python prints an exception from a finalizer, and would still exit with status 0."""
    is_interactive = hasattr(sys, "ps1")
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not is_interactive:
        close_after_interrupt(close)
        return
    try:
        close(False)
    except BaseException:
        _native.fail_at_exit()
        raise
