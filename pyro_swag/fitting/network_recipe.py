"""The stages that fit a neural network."""

from .network.collect import collect
from .network.initialise import initialise
from .network.settle import settle
from .network.train import train
from .network.tune import tune

NETWORK = (initialise, train, tune, collect, settle)
#: With ``calibrate=False`` the guide is the published estimator of the same snapshots.
NETWORK_PUBLISHED = (initialise, train, collect, settle)
