"""Flat layouts, running moments, the Gaussian, metrics, files and errors."""
