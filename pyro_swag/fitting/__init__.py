"""Fitting a Gaussian to a potential: warm-up, collection and calibration."""
