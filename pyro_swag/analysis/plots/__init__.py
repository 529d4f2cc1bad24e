"""Plots, by subject. `pyro_swag.plots` is their public home."""
