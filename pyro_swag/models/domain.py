"""Moved to `target`."""

from .target import check_gaussian, check_point  # noqa: F401
