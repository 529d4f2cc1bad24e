"""Moved."""

from .evaluation import differentiable_recurrence  # noqa: F401
from .weights import frozen_layers  # noqa: F401
