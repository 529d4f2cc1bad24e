"""Predicting with a network's posterior, whether a collector, a baseline or a guide holds it."""
