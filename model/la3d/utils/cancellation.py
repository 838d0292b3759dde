"""Cooperative cancellation, checked before each encoder call and each decoding step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_check: ContextVar[Callable[[], None]] = ContextVar("cancellation_check", default=lambda: None)


@contextmanager
def cancellation_scope(check: Callable[[], None]) -> Iterator[None]:
    """Call `check` at each cancellation point of this thread. It cancels by raising."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


def raise_if_cancelled() -> None:
    """Mark a cancellation point. Outside a `cancellation_scope` it does nothing."""
    _check.get()()
