"""Thresholds for predicting with a plain network, and for tuning it."""

#: Outputs with up to this many columns get one noise scale each. Wider ones are usually pixels or
#: time steps, which share one.
MAX_NOISE_SCALES = 64

#: The range of the logarithm of a tuned temperature. Colder draws become hard votes, which flatter
#: a small validation set. At the hot end, every prediction is all but uniform.
LOG_TEMPERATURE_RANGE = (-2.0, 5.0)

#: The range of the logarithm of a tuned noise scale, around that of the residuals' root mean
#: square. It is wide enough never to bind unless the draws alone explain the residuals.
LOG_NOISE_RANGE = (-5.0, 5.0)

#: Where the search for a noise scale is centred if every residual is zero.
SMALLEST_NOISE = 1e-6

#: A temperature or noise scale is found to within this share, far below its sampling error.
SPREAD_TOLERANCE = 5e-3

#: The targets of one row, such as a sentence's tokens, are correlated, so standard errors are
#: taken over rows. Fewer rows than this give no useful one, and then each target counts alone.
MIN_ROWS_FOR_ERROR = 10

#: A loader that gives no more bytes than this is read once and kept for the other draws.
CACHE_BYTES = 256 << 20

#: Outputs whose sum over classes is this close to one are probabilities. It allows for bfloat16.
PROBABILITY_SUM_TOLERANCE = 5e-3

#: A weak classifier's logits can all lie between 0 and 1. They are taken for probabilities only if
#: there are this many, and they come within this margin of both ends, as logits then seldom do.
MIN_SIGMOID_OUTPUTS, SIGMOID_MARGIN = 30, 0.2

#: A `Predictor` runs as many draws at once as keep their largest tensor within this many bytes.
#: Larger tensors fall out of the processor's cache, and then one draw at a time is as fast.
GROUP_BYTES = 8 << 20

#: With `scores_only`, batches share a pass over the draws until their probabilities reach this
#: many bytes. More would take more memory; fewer would make the weights be drawn more often.
SCORE_WINDOW_BYTES = 64 << 20

#: With `scores_only`, logits are normalised in blocks of about this many, to keep copies small.
SCORE_BLOCK = 1 << 20

#: `predict` holds back up to this many bytes of outputs, and averages them together. For outputs
#: this small, averaging each draw alone would take longer than the arithmetic itself.
WAITING_BYTES = 128 << 10
