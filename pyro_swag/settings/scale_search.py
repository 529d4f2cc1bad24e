"""Thresholds of the search for a covariance's scales."""

#: The factors by which a scale moves, coarse and then fine. Held-out losses are flat within a
#: factor of two in variance, so a finer step would only fit noise.
STEPS = (4.0, 2.0)

#: How far a scale may move from the published one, either way. It is a factor of 64 in the
#: standard deviation; draws that are so much narrower predict as their mean does.
MAX_RATIO = 4.0**6

#: In nats for each row, a gain that is too small to act on. As the width vanishes, a gain and its
#: standard error vanish together, so their ratio alone would never stop the search.
NEGLIGIBLE_GAIN = 1e-4
