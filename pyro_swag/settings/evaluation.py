"""Limits on evaluating a model: recorded graphs, vectorised draws and dense Hessians."""

#: A dense Hessian of this many latents takes 200 MB, and about a minute to factorise.
MAX_HESSIAN_SIZE = 5000

#: Full and last batches, for training, held-out and whole data, with two to spare. Arguments of
#: more forms than this would spend longer on recording than replaying saves.
MAX_GRAPHS = 8

#: A graph cannot see plain Python state, such as a counter, so it is compared with the model at
#: its first replays, and then rarely enough to cost a few percent.
FIRST_CHECKED_REPLAYS = 2
REPLAYS_BETWEEN_CHECKS = 500

#: A replay runs the same kernels, so it differs by rounding alone: some 100 float32 steps.
REPLAY_TOLERANCE = 1e-5

#: Points are vectorised in chunks whose intermediate results about fit a processor's cache.
VECTORISED_BYTES = 32 << 20

#: With fewer points than this, `vmap`'s overhead exceeds a loop's.
FEWEST_VECTORISED_POINTS = 3

#: Gradients are added to their float64 sums this many at a time, to bound the temporary copies.
SUMMED_ELEMENTS = 1 << 22

#: A loss beyond this has gradients whose squares overflow float32.
OVERFLOWING_LOSS = 1e18

#: An overflowing start is divided by ten at most this often, which covers features up to 1e8.
START_SHRINKINGS = 8

#: The variance of latents that a guide does not see: small beside any sensible prior's.
HIDDEN_LATENT_VARIANCE = 1e-4

#: This many draws notice, two times in three, a Gaussian with 5% of its mass outside the model.
DOMAIN_DRAWS = 20
