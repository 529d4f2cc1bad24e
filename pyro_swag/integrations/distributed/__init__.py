"""SWAG under `torch.distributed`: sharded statistics, and prediction spread over ranks.

`DistributedDataParallel` needs nothing from here: a plain `SWAG` on each rank sees the same
weights, and so holds the same posterior.
"""

from .ranks import gather_members, predict_across_ranks
from .sharded import ShardedSWAG

__all__ = ["ShardedSWAG", "gather_members", "predict_across_ranks"]
