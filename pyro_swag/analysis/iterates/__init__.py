"""Moved to trajectory.py."""
