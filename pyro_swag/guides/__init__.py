"""SWAG as a Pyro guide."""
