"""Thresholds for reading a model's data."""

#: Two runs on the same rows, in batches of different shapes, agree to this share of a term's size.
#: It is far above float32's rounding in a deep network, and below the effect of one row on others.
ROW_TOLERANCE = 1e-3

#: The same for two runs of one call, which differ only in the order of an accelerator's sums.
REPEAT_TOLERANCE = 1e-5

#: A cut is tried on about this many rows: enough that a mask rarely hides them all.
TRIAL_ROWS = 7

#: The most sets of arguments that are tried as the rows. It covers every set of five arguments.
MOST_TRIALS = 32

#: An exact pass joins small batches until one call computes this many bytes. Python's overhead is
#: then negligible, and the tensors of several points still fit in a processor's cache.
MERGED_BYTES = 1 << 20

#: An exact pass up to this size is kept in memory. A larger one is read again each time.
CACHE_BYTES = 256 << 20

#: A loader that does not shuffle is shuffled by whole batches, within a buffer of this size. In a
#: fixed order SGD settles into a cycle, which snapshots can hit in step.
SHUFFLE_BYTES = 8 << 20

#: The most batches in that buffer, for the sake of batches whose size cannot be seen.
SHUFFLE_BATCHES = 256

#: An exact pass over a random model averages this many runs for each minibatch that it takes to
#: cover the rows, which leaves an error of about a fifth of a posterior sd.
RUNS_PER_BATCH = 25

#: The fewest and the most of those runs, for the sake of the error and of the cost.
FEWEST_RUNS, MOST_RUNS = 32, 256

#: Exports and scores take their draws in chunks of this size, so that the weights of a large
#: network are never all in memory at once.
DRAW_BYTES = 128 << 20
