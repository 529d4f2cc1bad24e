"""Moved."""

from .prediction import Average  # noqa: F401
