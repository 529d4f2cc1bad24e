"""Moved."""

from ..predicting.lift import NetworkModel, lift  # noqa: F401
