"""Keeping other threads, and Ctrl-C, out of work that must not be cut into."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """Keep other threads out of such blocks. It may be nested, and serves as a decorator too.

    Pyro has one stack of handlers for the whole process, so two models that ran at once would
    each pass through the other's handlers.
    """
    with _lock:
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver a Ctrl-C that arrives inside the block once the block has finished."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    held = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if held:
        previous(*held[0])
