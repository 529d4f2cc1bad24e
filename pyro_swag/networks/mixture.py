"""SHIM"""

from .collector import MultiSWAG  # noqa: F401
from .posterior import PosteriorMixture as Mixture  # noqa: F401
