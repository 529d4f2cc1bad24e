"""One rank's share of the work of drawing from a Gaussian over sharded weights."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ...core.errors import NotFittedError, check_choice
from ...core.estimators import PUBLISHED_SCALES, check_collected
from ...core.gaussian import LowRankGaussian, standard_normal_
from ...networks.batches import Batches, BatchParser, Unpack
from ...networks.likelihoods import LikelihoodLike
from ...networks.posterior import Draw, Tuning
from ...networks.variants import Collection, Variant
from .ranks import signature
from .shards import OUT_OF_STEP, ShardedWeights, needs_whole_weights


class ShardGaussian(LowRankGaussian):
    """The local coordinates of a Gaussian, drawn so that the ranks' parts form one joint draw.

    The K-vector that mixes the deviations is the same on all ranks, or weights on different
    ranks would be uncorrelated. The diagonal noise differs between shards, or they would be
    spuriously correlated; between replicas of one shard it does not.
    """

    def __init__(self, local: LowRankGaussian, weights: ShardedWeights) -> None:
        super().__init__(local.loc, local.rows, local.cov_diag, local.row_scale)
        self.weights = weights

    def _noise(self, out: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        ranks, numbers = self.weights.ranks, self.weights.shard_numbers()
        ranks.check_same(len(out), OUT_OF_STEP)
        device = torch.device("cpu") if generator is None else generator.device
        seed = ranks.gather(int(torch.randint(2**62, (), generator=generator, device=device)))[0]
        shared, own = torch.Generator().manual_seed(seed), torch.Generator(out.device)
        mixing = standard_normal_(out.new_empty(len(out), len(self.rows)), shared)
        seeds = torch.randint(2**62, (len(numbers),), generator=shared, device="cpu").tolist()
        parts = out.split(self.weights.layout.sizes, dim=-1)
        for part, weight_seed, number in zip(parts, seeds, numbers, strict=True):
            standard_normal_(part, own.manual_seed(weight_seed + number))
        return mixing, out


class ShardedVariant(Variant):
    """A live view of a `ShardedSWAG` as one estimator. All ranks call its methods together."""

    weights: ShardedWeights

    def __init__(self, weights: ShardedWeights, collection: Collection, name: str) -> None:
        choices = (*PUBLISHED_SCALES, "swa")
        super().__init__(weights, collection, check_choice("variant", name, choices))

    def draws(
        self,
        num_samples: int,
        generator: torch.Generator | None = None,
        antithetic: bool = False,
        tuning: Tuning | None = None,
    ) -> Iterator[Draw]:
        self.weights.ranks.check_same((self.variant_name, num_samples, antithetic), OUT_OF_STEP)
        return super().draws(num_samples, generator, antithetic, tuning)

    def tune(
        self, batches: Any, likelihood: LikelihoodLike | None = None, *args: Any, **options: Any
    ) -> Tuning:
        """As `SWAG.tune`, with the same validation batches and `bn_data` on every rank."""
        ranks = self.weights.ranks
        with ranks.failing_together():
            parser = BatchParser(self.weights.network, True, options.get("unpack"))
            parsed = Batches("batches", batches, parser)
            rows = [signature([*batch.tensors(), batch.targets]) for batch in parsed]
        ranks.check_same(
            rows,
            "The ranks were given different validation batches, and would choose different "
            "scales. Give each the same batches, with no DistributedSampler or shuffling.",
        )
        self.tuning = ranks.gather(super().tune(batches, likelihood, *args, **options))[0]
        return self.tuning

    def posterior(self, scale: float = 1.0, *, tuning: Tuning | None = None) -> Distribution:
        if self.weights.is_sharded:
            raise needs_whole_weights("The joint distribution")
        posterior = super().posterior(scale, tuning=tuning)
        if isinstance(posterior, LowRankGaussian):
            posterior.rows = posterior.rows.clone()  # A checkpoint loads into the live rows.
        return posterior

    def swa_network(self, bn_data: Any = None, *, unpack: Unpack | None = None) -> nn.Module:
        if self.weights.is_sharded:
            raise needs_whole_weights("A copy of the network")
        return super().swa_network(bn_data, unpack=unpack)

    def networks(self, *args: Any, **options: Any) -> Iterator[nn.Module]:
        """As `SWAG.networks`, once the statistics are loaded onto an unsharded network."""
        if self.weights.is_sharded:
            raise needs_whole_weights("A copy of the network")
        return super().networks(*args, **options)

    def _check_ready(self) -> None:
        """One shard may be empty, or may never have moved, so long as another is ready."""
        refusal: str | None = ""
        if self.weights.layout.size:
            try:
                check_collected(self.moments, self.variant_name)
                refusal = None
            except NotFittedError as error:
                refusal = str(error)
        refusals = self.weights.ranks.gather(refusal)
        if None not in refusals:
            raise NotFittedError(max(refusals))
        self.collection.cache.clear()
        self.moments.move_to(self.weights.reference())

    def _gaussian(self, scales: tuple[float, float]) -> LowRankGaussian:
        self.weights.ranks.check_same(scales, OUT_OF_STEP)
        return ShardGaussian(super()._gaussian(scales), self.weights)
