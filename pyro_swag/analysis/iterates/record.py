"""Moved to trajectory.py."""

from ..trajectory import iterates_to_arviz

__all__ = ["iterates_to_arviz"]
