"""The network recipe, and the baselines that share its start."""

# The budget

#: Passes over the rows. It is the length of a usual SWAG run on a small image set.
EPOCHS = 30
#: A small data set needs more passes than that, so the default budget has at least this many steps.
LEAST_STEPS = 3000
#: Batches below `BATCH_SIZE` get more steps in proportion, up to this many. On 350 rows of UCI
#: data, 8,000 steps predicted 0.02 nats better than 3,000.
MOST_SMALL_STEPS = 8000
#: Rows in a minibatch, unless that would leave an epoch with fewer than `LEAST_BATCHES`. SWAG's
#: width comes from the noise between minibatches, so a small data set gets small ones.
BATCH_SIZE, LEAST_BATCHES = 128, 8
#: BatchNorm needs several rows, however few there are in all.
LEAST_BATCH_SIZE = 4

# Training

#: Adam's rate in each phase, as a share of a weight's typical size. For a fan-in of 784 they are
#: 0.0036, 0.001 and 0.00036, which span the usual rates.
RATES = (0.1, 0.03, 0.01)
#: Weights that are trained already get rates this much lower, as in fine-tuning.
FINE_TUNING = 0.3
#: The typical size of a latent or parameter that no layer gives a size, such as a log noise scale.
OTHER_UNIT = 0.3
#: A weight's typical size is at least this share of its distance from its start. Steps then grow
#: from window to window, and the last layer reaches targets in the thousands.
TRAVEL_SHARE = 0.1
#: Adam's second moment forgets this share a step (Kingma and Ba, 2015). With a short memory, the
#: prior would erase a weight between the rare batches that use it.
FORGETTING = 0.001
#: Adam's momentum, from the same paper.
MOMENTUM = 0.9
#: A new optimiser's rate rises over this many steps, while it learns the size of the gradients.
RAMP_STEPS = 10

# Windows

#: The budget is this many full windows: three at the first rate, one at each other, and a repeat.
WINDOWS_IN_BUDGET = 6
#: A small, noisy data set can be overfitted within a hundred steps, so windows begin this short.
SHORTEST_WINDOW = 25
#: The share of a window that passes before its first snapshot, while the iterates leave the last.
SETTLING_SHARE = 0.2
#: Twice the default rank, and enough for `diagnose` to test.
NUM_SNAPSHOTS = 40
#: Steps between looks for divergence, and between states that Ctrl-C can leave.
STEPS_PER_CHECK = 25

# Held-out rows

#: The share of the rows that choose the window and the width, and the most that are needed. With
#: a thousand, the standard error of a difference in log density is about 0.005.
HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 1000
#: A default gives way only to a choice that still wins without this many of its best rows, or a
#: tenth of them if that is fewer. Among a few dozen rows, three outliers can outweigh the rest.
OUTLIERS, MOST_OUTLIER_SHARE = 3, 0.1
#: Draws that score a candidate. They come in mirrored pairs, which cancels most of their noise.
SCORING_DRAWS = 16
#: Draws are scored together in about this much memory. More would only fall out of the cache.
SCORING_BYTES = 32 << 20
#: A noise scale's logarithm moves in these steps, coarse and then fine, and at most this far.
#: The finest step is only for the final value.
NOISE_STEPS, MOST_NOISE_SHIFT = (0.6, 0.15, 0.05), 12.0

# Latents outside the network

#: Minibatches, each at its own draw of the weights, that estimate their curvature.
CURVATURE_BATCHES = 8
#: A site's entries are probed in this many groups, so the curvature is exact for a site that is
#: no larger, and for one whose entries are independent given the rest.
CURVATURE_PROBES = 8
#: The step of the central difference, as a share of a latent's typical size.
CURVATURE_STEP = 0.1
#: Newton steps for a prior's scale. Each moves its logarithm by one at most.
NEWTON_STEPS = 12

# BatchNorm

#: Training rows that refresh the statistics for each draw. A mean's error is then 4% of its sd.
REFRESH_ROWS = 512
#: The most minibatches that those rows may come from, since each is a run of the model.
REFRESH_BATCHES = 16

# Baselines

#: Steps of SVI after training. Standard deviations can then move by a factor of e⁵ or so.
SVI_STEPS = 1000
#: SVI is scored after these shares of its steps, since a wide prior can lead it away from the data.
SVI_STOPS = (1 / 16, 1 / 4, 1.0)
#: At each stop it is scored at its own width, and with its variances times this.
SVI_NARROWING = 1 / 16
#: Its first standard deviation, as a share of a weight's typical size.
SVI_FIRST_SCALE = 0.1
#: Adam's rate for the logarithms of its standard deviations.
SVI_SCALE_RATE = 0.01
#: Minibatches whose gradients estimate Laplace's curvature, to about 10% for each weight.
FISHER_BATCHES = 200
