"""Switching distributions' checks on or off for a block, in the calling thread alone.

Pyro's and torch's switches are shared by the whole process. While any thread is in such a block
they hold flags that answer each thread separately, and afterwards they hold what they did before.

The first `torch.compile` in a process turns torch's switch off for good and leaves Pyro's on, so
only Pyro's tells what the user wants.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyro
from torch.distributions import Distribution

from . import private

# In this order, because setting the first also sets the second.
_SETTERS: dict[str, Any] = {
    "validate_distributions_pyro": pyro.distributions.enable_validation,
    "validate_distributions_torch": Distribution.set_default_validate_args,
    "validate_infer": pyro.infer.enable_validation,
    "validate_poutine": pyro.poutine.enable_validation,
}
_thread = threading.local()
_lock = threading.Lock()
_open_blocks = 0


class _Flag:
    """A switch's value as the asking thread should see it.

    torch's switch is an attribute of the class of distributions, where a flag acts as a property.
    So it also overrules the switch of a distribution made beforehand, such as a PyroSample's prior.
    """

    def __init__(self, switch: str, outside: bool) -> None:
        self.switch, self.outside = switch, outside

    def __bool__(self) -> bool:
        return getattr(_thread, "values", {}).get(self.switch, self.outside)

    def __eq__(self, other: object) -> bool:
        return bool(self) == other

    def __get__(self, distribution: Distribution | None, _: type) -> Any:
        if distribution is None:
            return self
        if getattr(_thread, "values", {}).get(self.switch) is False:
            return False
        return vars(distribution).get(private.OWN_VALIDATION_SWITCH, bool(self))

    def __set__(self, distribution: Distribution, value: bool) -> None:
        vars(distribution)[private.OWN_VALIDATION_SWITCH] = value


@contextmanager
def _switched(values: dict[str, bool]) -> Iterator[None]:
    global _open_blocks
    before = getattr(_thread, "values", {})
    with _lock:
        _open_blocks += 1
        for switch, value in _current().items():
            _SETTERS[switch](value if isinstance(value, _Flag) else _Flag(switch, bool(value)))
    try:
        _thread.values = {**before, **values}
        yield
    finally:
        _thread.values = before
        with _lock:
            _open_blocks -= 1
            for switch, value in () if _open_blocks else _current().items():
                _SETTERS[switch](value.outside if isinstance(value, _Flag) else value)


def _current() -> dict[str, Any]:
    return {switch: pyro.settings.get(switch) for switch in _SETTERS}


@contextmanager
def validated() -> Iterator[None]:
    """Check arguments and observations, unless Pyro's validation is off."""
    is_wanted = pyro.distributions.is_validation_enabled()
    if not is_wanted or pyro.settings.get("validate_distributions_torch"):
        yield
        return
    with _switched({"validate_distributions_torch": True}):
        yield


@contextmanager
def unvalidated() -> Iterator[None]:
    """Skip argument checks, which branch on values and turn a NaN into an exception."""
    with _switched(dict.fromkeys(_SETTERS, False)):
        yield
