"""SVI, Laplace, dropout and ensembles, to compare SWAG with."""
