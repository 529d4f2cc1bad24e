"""Thresholds by which a checkpoint is taken to come from another run."""

#: How many weights of each checkpoint are compared. Distances between samples of this size are
#: within a few percent of the true ones, and a thousand checkpoints need 32 MB.
SAMPLED_WEIGHTS = 8192

#: Checkpoints of one run form a chain whose links change in length gradually, as the learning
#: rate does. A link this many times longer than every shorter one joins two runs. A tenfold drop
#: in the rate shortens the links of a settled run by about √10, which stays below it.
GAP_RATIO = 4.0

#: The weight matrices of independently initialised networks are nearly orthogonal, and those of
#: neighbouring checkpoints nearly parallel. This cosine lies halfway between the two.
LEAST_COSINE = 0.5
