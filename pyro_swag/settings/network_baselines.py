"""Settings of the baselines for networks."""

#: Rows in each Jacobian of a diagonal Laplace fit. Its cost grows with the square of the rows.
JACOBIAN_ROWS = 32

#: SVI's steps, if no number of epochs is given. It starts from trained weights, so few will do.
SVI_STEPS = 1000
#: The standard deviations move on a log scale, so they need a higher rate than the means.
SVI_SCALE_LR_RATIO = 10.0
#: The last rate as a share of the first. A lower rate leaves less gradient noise in the result.
SVI_FINAL_LR_RATIO = 0.1
