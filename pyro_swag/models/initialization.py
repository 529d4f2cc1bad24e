"""Moved to `sites`."""

from .sites import INITIAL_VALUE, init_dispersed, init_near_prior, init_near_zero, is_users_choice  # noqa: F401
