"""Moved to `tables`."""

from .tables import as_tensor, class_labels, is_array, is_table, match_shape  # noqa: F401
