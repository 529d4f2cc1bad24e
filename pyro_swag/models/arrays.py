"""Moved to `calls`."""

from .calls import try_model  # noqa: F401
