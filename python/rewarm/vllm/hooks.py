"""Hears of calls to vLLM's methods, where its connector interface tells nothing of them."""

import functools
from collections.abc import Callable
from typing import Any


@functools.cache
def around(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls `wrapper` in the method's place, with the method and then its arguments, `self` too."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(*args: Any, **kw: Any) -> Any:
        return wrapper(method, *args, **kw)

    setattr(owner, name, wrapped)


@functools.cache
def before(owner: type, name: str, note: Callable[..., None]) -> None:
    """Calls `note` with the method's arguments, `self` included, ahead of each call."""

    def noting(method: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        note(*args, **kw)
        return method(*args, **kw)

    around(owner, name, noting)


@functools.cache
def after(owner: type, name: str, note: Callable[..., None]) -> None:
    """Calls `note` with the method's arguments, `self` included, each time it has returned."""

    def noting(method: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        result = method(*args, **kw)
        note(*args, **kw)
        return result

    around(owner, name, noting)
