"""Moved to `sites`."""

from .sites import is_elementwise  # noqa: F401
