"""The SVI, MAP and Laplace baselines for Pyro models, and the costs that `compare` accepts."""

# The approach: L-BFGS on a mean-field ELBO with fixed draws

#: The first width, in the latents' own units, as in Pyro's autoguides.
INITIAL_SCALE = 0.1
#: Antithetic pairs of draws in a step. On a small model, sixteen points cost little more than one.
PAIRS = 8
#: Evaluations in a round, after which the coordinates are whitened afresh, and the most rounds.
ROUND_EVALUATIONS, MOST_ROUNDS = 40, 25
#: The approach ends when a round gains fewer nats than this. Stochastic steps do the rest.
ROUND_GAIN = 0.05
#: A round ends early when a step promises less than this. A narrow valley's steps promise little.
STEP_GAIN = 1e-4
#: Draws that reach where the model fails are made this many times narrower.
RETREAT = 4.0

# Stochastic steps, whose rate falls to zero in each cycle

#: The first rate, in the guide's own standard deviations. A width can then grow a hundredfold in
#: the first cycle.
RATE = 0.1
#: Each cycle is twice as long as the last, so that a small gain shows that more would not help.
CYCLES = (200, 400, 800, 1600, 3200)
#: The same for guides that only Pyro's own `SVI` can train, whose rate is in the latents' units.
STOCK_RATE, STOCK_CYCLES = 0.02, (500, 1000, 2000, 4000)
#: Their rate falls to this share in each cycle, and their ELBO is measured on this many draws.
STOCK_FINAL_SHARE, STOCK_CHECK_DRAWS = 0.01, 64
#: Minibatch gradients are corrected by an exact one, which is renewed after this many steps.
STEPS_PER_ANCHOR = 50
#: A dense covariance takes a pair of draws for this many latents, or its noise limits the rate.
LATENTS_PER_PAIR = 8
#: Adam's memories of the gradient and its square. The second is short, since widths change fast.
MOMENTUM, SQUARE_MEMORY = 0.9, 0.95
#: The most that one step may change a covariance's factor, relative to the covariance.
LARGEST_CHANGE = 0.5
#: The factor of a low-rank guide starts at this share of the widths. At zero it has no gradient.
INITIAL_FACTOR = 0.1

# Convergence

#: A fit has converged when it stands to gain less than these nats, and these for each latent.
#: A mean that is off by 0.1 sd, or an sd that is off by 7%, costs 0.005.
TOLERANCE, TOLERANCE_PER_LATENT = 0.02, 0.005
#: A gain counts only as far as it exceeds this many of its standard errors.
STANDARD_ERRORS = 2.0
#: The gain is measured on this many groups of `PAIRS` pairs.
CHECK_GROUPS = 16

# Laplace

#: The multiples of the Hessian's diagonal that are tried, beyond the least that is needed.
DAMPINGS = tuple(10 ** (power / 2) for power in range(-12, 7))
#: The least eigenvalue of a Hessian with a unit diagonal that counts as positive.
LEAST_CURVATURE = 1e-9
#: Antithetic pairs, shared by all dampings, for the ELBO that chooses among them.
DAMPING_PAIRS = 32

# compare

#: Draws for held-out scores. Each draw of a network is a pass over the data, so it gets the number
#: of Maddox et al. (2019).
GUIDE_DRAWS, NETWORK_DRAWS = 1000, 30
#: A Pyro network counts as such from this many weights. A smaller one is as quick as any model.
LARGE_NETWORK = 1000
#: With fewer draws than this, a tail has too few points for k̂ and PSIS-LOO (Vehtari et al., 2024).
FEWEST_TAIL_DRAWS = 100
