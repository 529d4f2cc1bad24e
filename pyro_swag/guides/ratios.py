"""Moved to `fast_predictive`."""

from .fast_predictive import log_ratios as log_ratios
