"""How an unfitted guide learns in the user's own SVI loop."""

#: Steps in the newest block of the history. Fewer would not average out the draws' own noise.
BLOCK_STEPS = 16
#: Two blocks merge once they are this small a share of all newer steps, so that a few dozen blocks
#: cover any run, with edges about a third apart.
MERGED_SHARE = 0.5
#: A regression may use this last share of a run. In the first third the optimiser was arriving.
REGRESSED_SHARE = 2 / 3
#: A large model averages at most this last share. A network's units keep changing their roles, so
#: an average over longer predicts worse than the last iterate.
AVERAGED_SHARE = 1 / 4
#: The correlations that draws are made with are renewed whenever the run has grown by this factor.
RENEWAL_GROWTH = 1.15
#: Snapshots taken while the run doubles in length. The guide reports the last two doublings.
SNAPSHOTS_PER_DOUBLING = 16
#: A regression needs this many draws for each latent before its residuals can say how good it is.
DRAWS_PER_LATENT = 3
#: A regression is trusted when noise could change no precision by more than this share, which is
#: about a fifth of an sd in the worst direction and far less in any one latent.
TRUSTED_BLUR = 0.5
#: Rounds of the regression, each in the coordinates that the last one whitened.
REGRESSION_ROUNDS = 4
#: The loop has arrived if its mean gradient points to a mean under this many sds away.
ARRIVED = 1.0
