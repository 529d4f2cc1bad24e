"""Moved."""

from ..predicting.predict import as_posterior as check_posterior  # noqa: F401
from ..predicting.predict import predict  # noqa: F401
from .averaging import Averager  # noqa: F401
