"""Hears of calls to vLLM's methods, where its connector interface tells nothing of them."""

import functools
from collections.abc import Callable
from typing import Any


@functools.cache
def before(owner: type, name: str, note: Callable[..., None]) -> None:
    """Calls `note` with the method's arguments, `self` included, ahead of each call."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def noting(*args: Any, **kw: Any) -> Any:
        note(*args, **kw)
        return method(*args, **kw)

    setattr(owner, name, noting)


@functools.cache
def after(owner: type, name: str, note: Callable[..., None]) -> None:
    """Calls `note` with the method's arguments, `self` included, each time it has returned."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def noting(*args: Any, **kw: Any) -> Any:
        result = method(*args, **kw)
        note(*args, **kw)
        return result

    setattr(owner, name, noting)
