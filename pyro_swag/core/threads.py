"""Taking turns at running Pyro models."""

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
