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

#: Held-out rows count as wanting no width only if they narrowed every scale by at least this
#: factor. It is a quarter of the standard deviation; a milder choice keeps most of the uncertainty.
NO_WIDTH_RATIO = 16.0

#: All widths that are far too large predict equally badly, which strands a local search. So before
#: the published scales are kept, they are divided by these factors.
FAR_RATIOS = (4.0**3, MAX_RATIO)
