"""The Markov chains that check a Gaussian and correct it."""

import math

# Hamiltonian Monte Carlo

#: A small model's gradient costs about as much at this many points as at one.
CHAINS = 32
#: The mean acceptance probability that the step size is tuned for. It is Stan's default.
ACCEPTANCE = 0.8
#: A divergence counts as this many rejections, which holds divergences near 1% or below.
DIVERGENCE_WEIGHT = 20.0
#: If the other trajectories are accepted this often, those that diverged met a wall, such as a
#: point where the model fails, and a smaller step would not help.
EXACT_ACCEPTANCE = 0.98
#: A trajectory whose energy grows by this much has diverged (Hoffman and Gelman, 2014).
DIVERGENT_ENERGY = 1000.0
#: The first step size is this many times d^(−1/4), the scaling for d whitened coordinates.
FIRST_STEP = 1.0
#: A trajectory's duration varies by this share, so that no period is hit every time.
JITTER = 0.5
#: After a quarter of its period, a standard normal's trajectory has forgotten its start.
QUARTER_TURN = math.pi / 2

# The check

#: What the check promises to notice: a mean that is off by this many standard deviations, or a
#: standard deviation that is off by this factor either way.
WRONG_SHIFT, WRONG_RATIO = 0.35, 4 / 3
#: It warns from this share of those errors (0.23 sd, a ratio of 0.83). That leaves room for its
#: own noise, and for chains that have not yet spread all the way.
ALARM_SHARE = 0.65
#: It passes a guide early once every error is this many standard errors short of being wrong.
SURE_ERRORS = 3.0
#: Transitions before the first look. Each later look comes after twice as many.
FIRST_LOOK = 8
#: The share of the transitions that is dropped, because the chains were still near their start.
CHECK_BURN_IN = 0.25
#: The check's budget, in gradients for each chain. It buys 40 to 200 transitions.
CHECK_GRADIENTS = 400
#: Beyond this many rows each point's gradient is dear, so the chains and the budget are halved.
MANY_ROWS = 20_000
#: Among n elements an error must exceed √(this × ln n) standard errors. Noise alone reaches about
#: √(2 ln n).
MULTIPLICITY = 3.0
#: The most leapfrog steps in one of the check's trajectories.
CHECK_LEAPFROGS = 12
#: The check passes nothing until its trajectories add up to this many quarter turns.
FEWEST_TURNS = 4

# The correction

#: The effective sample size that Vehtari et al. (2021) ask for before R-hat can be trusted.
EFFECTIVE_SIZE = 400
#: Split R-hat is about 1 + 1 / (effective draws in a chain) even when all is well. So this bound
#: also asks each chain for 20 of them.
R_HAT = 1.05
#: A heavy tail makes an sd noisier than the effective size says, and chains that have converged go
#: on to make up for it. They make at most this many times the draws, as there may be no finite sd.
HEAVY_TAIL_DRAWS = 3
#: The default budget, in gradients for each chain. It is about a minute on a small model.
GRADIENTS = 30_000
#: The most leapfrog steps in one trajectory.
LEAPFROGS = 128
#: The transitions in each window of warm-up. The geometry is fitted again after each.
WINDOWS = (15, 20, 30)
#: Warm-up goes on, in doubling windows, while the last window's R-hat is above this.
WARM_R_HAT = 1.3
#: It opens no such window once it has used this share of the budget.
WARM_UP_SHARE = 0.25
#: Transitions that tune the step size to the final geometry.
SETTLING = 20
#: Draws from each chain before the first test of convergence, and their growth between tests.
FIRST_DRAWS, GROWTH = 100, 1.25
#: Sampling stops at this many draws from each chain, which bounds the memory.
MOST_DRAWS = 2000
#: Divergences hide about their own share of the posterior. A tail of more than this share would
#: move a standard deviation by a tenth.
DIVERGENT_SHARE = 0.02
#: The geometry is fitted to at most this many of a window's draws.
GEOMETRY_DRAWS = 1024
#: Up to this many latents the metric is dense. Beyond, it has `METRIC_RANK` wide directions and
#: as many narrow ones, since the draws are too few for more.
DENSE_METRIC, METRIC_RANK = 256, 16
#: Added to both scatter matrices, which stuck chains can leave singular. It is nutpie's value.
METRIC_RIDGE = 1e-5
#: The degrees of centring that each element chooses among, evenly spaced from 0 to 1.
CENTRINGS = 11
#: The most latents whose draws fit in a few gigabytes.
MOST_LATENTS = 20_000
#: A network with more weights has too many equivalent modes for chains ever to agree.
MOST_NETWORK_WEIGHTS = 500
