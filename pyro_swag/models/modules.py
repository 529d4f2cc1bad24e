"""Moved to `contexts`."""

from .contexts import kept_buffers  # noqa: F401
