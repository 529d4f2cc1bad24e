"""Settings of the baselines for networks."""

#: Rows in each Jacobian of a diagonal Laplace fit. Its cost grows with the square of the rows.
JACOBIAN_ROWS = 32
#: Laplace's search starts from the best of the prior's variance times each of these. Every prior
#: that is much too wide predicts equally badly, which would strand a search from only one.
PRIOR_STARTS = (1.0, 1 / 64, 1 / 64**2)

#: Outputs with up to this many columns get a noise scale for each, as they do in `tune`.
MAX_NOISE_SCALES = 64
#: The least noise that is estimated, so that an exact fit still has a finite density.
MIN_NOISE = 1e-6

#: SVI's steps, if no number of epochs is given. It starts from trained weights, so few will do.
SVI_STEPS = 1000
#: The standard deviations move on a log scale, so they need a higher rate than the means.
SVI_SCALE_LR_RATIO = 10.0
#: The last rate as a share of the first. A lower rate leaves less gradient noise in the result.
SVI_FINAL_LR_RATIO = 0.1
