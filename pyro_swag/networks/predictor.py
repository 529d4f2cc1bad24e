"""Moved."""

from ..predicting.predictor import Predictor  # noqa: F401
