"""Moved."""

from .serving import evaluation_mode  # noqa: F401
