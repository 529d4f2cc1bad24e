"""The statistical recipe: warm-up, the search for a mode, collection and calibration.

Lengths are in posterior standard deviations unless they say otherwise, so that none depends on
the units of the data.
"""

# The start

#: Draws from each prior, as in Pyro's `init_to_median`.
PRIOR_DRAWS = 15
#: Beyond this unconstrained value, float32 has rounded a draw to the edge of its support.
EDGE_OF_SUPPORT = 20.0
#: Under stock SVI, a latent starts at zero if that is within this many of its prior's sds. The
#: figure is generous, because a few draws give the sd only roughly.
PLAUSIBLE_ZERO = 10.0

# Warm-up

#: Adam at this rate travels about 20 units in these steps, enough for standardised data. On other
#: data, the search for the mode goes the rest of the way.
WARMUP_STEPS, WARMUP_RATE = 500, 0.05
#: A NaN is passed on from step to step, so SGD looks for one only this often.
STEPS_PER_CHECK = 50

# Local curvature

#: Up to this many latents, every correlation is estimated. The algebra grows with the cube.
DENSE_LIMIT = 256
#: Eight random probes give a row norm of the Hessian to about a quarter, enough for a scale.
CURVATURE_PROBES = 8
#: The first probes step this share of each value, which float32 still resolves.
FIRST_PROBE_SHARE = 0.01
#: Rounds of rescaling, for the scales and then for all directions. Each may change a width by this
#: factor, since a finite difference says little about a much longer or shorter step.
SCALE_ROUNDS, DIRECTION_ROUNDS, MOST_RESCALING = 12, 4, 30.0
#: A preconditioner needs its widths only to within this factor.
GOOD_ENOUGH_RESCALING = 2.0
#: No width grows past this, in the latents' own units, so that its square fits in float32.
WIDEST = 1e12

# The search for a mode

#: L-BFGS evaluations in all, and the number of the first round. A well-posed model needs under 100.
MODE_EVALUATIONS, FIRST_ROUND = 200, 15
#: The search has arrived when a whole round gains fewer nats than this.
MODE_GAIN = 0.02
#: At a kink, such as a lasso's, the whitened gradient stays of order one. Above this mean square,
#: a round that gains nothing has stalled instead.
MODE_GRADIENT = 4.0
#: A width of fewer floating-point steps than this is taken for the neck of a funnel, and not
#: for a mode.
ROUNDING_STEPS = 8

# Collection

#: Two hundred snapshots give each variance of the published estimator to about a tenth.
SNAPSHOTS = 200
#: The fewest and most steps between snapshots, around the time that SGD takes to forget its place.
SNAPSHOT_SPACING = (5, 25)
#: The first steps only spread the iterates out from the mode, so this share is not recorded.
SETTLING_SHARE = 0.1
#: Made-up gradient noise is that of minibatches this many times smaller than the data.
NOISE_RATIO = 10.0
#: Minibatches from which the gradient noise is measured, to about a seventh.
NOISE_BATCHES = 100
#: Steps of power iteration for the largest curvature, which limits the rate.
POWER_STEPS = 10
#: A gradient of this many sds of the noise that its rate was chosen for never comes by chance. It
#: shows that the rate is unstable, as it is near the wall of a funnel.
LARGEST_GRADIENT = 10.0

# Calibration

#: Antithetic pairs in a cloud. A dense cloud also needs more pairs than latents, by this factor.
PAIRS, PAIRS_PER_LATENT = 16, 1.5
#: Pairs in a dense cloud once passes are averaged, where fewer and larger passes are cheaper.
AVERAGED_PAIRS = 128
#: The approach has converged when a pass changes no mean or width by more than this, beyond its
#: own noise, provided that noise has a standard error under the second figure.
SETTLED_CHANGE, CLEAR_ERROR = 0.03, 0.05
#: Otherwise it pauses when this many passes in a row fail to raise the best ELBO by these nats.
PATIENCE, LEAST_GAIN = 3, 0.05
#: It has then converged if the second half of the averaged passes moves no mean or log width by
#: this much. A direction that the posterior does not bound widens by twice as much in that time.
SETTLED_DRIFT = 0.3
#: One pass may widen a direction tenfold. If the ELBO then falls, the step is halved, so often.
LEAST_PRECISION, HALVINGS = 0.01, 4
#: A cloud that reaches where the model fails is made this many times narrower.
RETREAT = 4.0
#: However noisy a cloud is, the approach takes this share of its step.
LEAST_SHARE = 0.25
#: L-BFGS evaluations for the mean in one pass. For a Gaussian posterior its first step is exact.
MEAN_EVALUATIONS = 6
#: Passes are averaged until their error is this small, but no more passes than this are.
AVERAGED_ERROR, MOST_AVERAGED = 0.01, 14
#: While averaging, one cloud may multiply a precision by no more than these, since far from a
#: Gaussian its gradients have heavy tails.
AVERAGED_CHANGE = (0.5, 4.0)
#: A scale whose gradients scatter this many times too much or too little is set from that scatter,
#: because the regression is then swamped by its neighbours' errors.
FAR_SCATTER = 4.0
#: Below this `Cloud.nonlinearity`, curvature means the same all over the cloud.
NEARLY_GAUSSIAN = 0.1
#: Below this one, the posterior is so close to Gaussian that a second start cannot do better.
PLAINLY_GAUSSIAN = 0.025
#: The width of a guide that has learnt nothing yet, in the latents' own units, as in Pyro.
INITIAL_SCALE = 0.1
#: Up to this many latents, all correlations are tried after the low rank, and are kept if they
#: gain these nats. A dense pass takes a second or so at this size.
FULL_RANK_LIMIT, FULL_RANK_GAIN = 768, 1.0
#: Rounds of probes for the marginal variances, and each one's conjugate-gradient steps and
#: tolerance. Together they give an sd to about 4%.
MARGINAL_ROUNDS, SOLVER_STEPS, SOLVER_TOLERANCE = 8, 40, 1e-3
#: Draws for the ELBO by which candidates are compared. They share their noise.
CANDIDATE_DRAWS = 128

# Assessment

#: k̂ needs about a thousand draws. Where draws times rows and latents would exceed this work, it
#: gets fewer, but not under the second figure.
IMPORTANCE_DRAWS, FEWEST_IMPORTANCE_DRAWS, IMPORTANCE_WORK = 1000, 200, 20_000_000
#: Below the first k̂ an approximation is close, and below the second usable (Yao et al., 2018).
GOOD_PARETO_K, USABLE_PARETO_K = 0.5, 0.7
#: With this effective share the ratios are nearly equal, and k̂ describes only the far tails.
EVEN_WEIGHTS_SHARE = 0.9
#: If the whole tail lies above this share of the largest ratio, it is rounding error.
FLAT_TAIL = 0.95
#: Nats for each latent that matching the marginals may cost before the rank is called too low.
#: Error bars a third too wide cost about that.
WIDENING_COST = 0.1
#: An sd of fewer floating-point steps than this is mostly rounding.
RESOLVED_STEPS = 3
