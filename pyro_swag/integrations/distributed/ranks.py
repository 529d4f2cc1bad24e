"""Work that is spread over ranks: agreeing between them, and sharing out a model average."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...core.errors import SWAGError, check_choice
from ...core.hashes import checksum
from ...core.private import tree_leaves
from ...core.randomness import draw_seed
from ...networks.averaging import Averager
from ...networks.batches import Batches, Unpack
from ...networks.collector import SWAG, MultiSWAG
from ...networks.draws import Draw
from ...networks.evaluation import DrawRunner, likelihood_for
from ...networks.likelihoods import LikelihoodLike
from ...networks.posterior import NetworkPosterior, PosteriorMixture
from ...networks.prediction import Average, Prediction
from ...networks.weights import copy_network
from ...predicting.predict import as_posterior, check_draws


@dataclass(frozen=True)
class Ranks:
    """A process group; or this process alone, if `torch.distributed` is not initialised."""

    group: dist.ProcessGroup | None = None

    @property
    def size(self) -> int:
        return dist.get_world_size(self.group) if dist.is_initialized() else 1

    @property
    def own(self) -> int:
        return dist.get_rank(self.group) if dist.is_initialized() else 0

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, in rank order, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def check_same(self, value: Any, message: str) -> None:
        values = self.gather(value)
        if any(other != values[0] for other in values):
            raise SWAGError(message)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises on any rank, raise on all. It must not communicate itself."""
        try:
            yield
        except Exception as error:
            self.gather((type(error) if isinstance(error, SWAGError) else SWAGError, str(error)))
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure is not None:
                kind, message = failure
                raise kind(f"On rank {rank}: {message}")


def signature(batches: Batches) -> list[int]:
    """Alike in any process that was given the same batches."""
    return [checksum([*batch.tensors(), batch.targets], most=256) for batch in batches]


@torch.no_grad()
def predict_across_ranks(
    posterior: NetworkPosterior,
    inputs: Any,
    likelihood: LikelihoodLike | None = None,
    num_samples: int = 30,
    bn_data: Any = None,
    generator: torch.Generator | None = None,
    *,
    split: str = "draws",
    group: dist.ProcessGroup | None = None,
    targets: Any = None,
    antithetic: bool = False,
    batch_size: int | None = None,
    unpack: Unpack | None = None,
) -> Prediction:
    """`predict`, with each rank running a share of the draws and all getting the whole average.

    Every rank passes the same inputs. The other arguments are those of `predict`.

    Args:
        num_samples: The number of draws on all ranks together.
        split: ``"draws"`` if all ranks hold the same posterior. With generators seeded alike,
            the result is that of `predict` in one process. ``"members"`` if each rank holds its
            own collector, or `MultiSWAG` of several; every member then has the same weight.
        group: The process group; by default, all ranks.
    """
    ranks = Ranks(group)
    with ranks.failing_together():
        posterior = as_posterior(posterior, likelihood, bn_data)
        check_draws(num_samples)
        check_choice("split", split, ("draws", "members"))
        weights = posterior.weights
        if hasattr(weights, "ranks"):
            raise SWAGError("The ranks of a ShardedSWAG work on each draw together. Use predict().")
        batches = weights.batches("inputs", inputs, unpack=unpack, batch_size=batch_size)
        model = likelihood_for(posterior, likelihood, batches, targets=targets)
        averager = Averager(batches, model, targets)
        runner = DrawRunner(bn_data, unpack, batch_size)
        rows = signature(batches), checksum(tree_leaves(targets))
        own_members = len(posterior.members) if isinstance(posterior, PosteriorMixture) else 1
        probe = _probe(posterior, own_members) if split == "draws" else torch.zeros(0)
    ranks.check_same(
        (rows, num_samples, split, antithetic),
        "The ranks were given different inputs, targets or options, so their predictions cannot "
        "be averaged. Give each the same batches, with no DistributedSampler or shuffling.",
    )
    first, *others = ranks.gather(probe)
    if not all(p.shape == first.shape and p.allclose(first, 1e-4, 1e-6) for p in others):
        raise SWAGError(
            "The ranks hold different posteriors, or tuned or explored them apart. Pass group= to "
            "explore(), or for one member of a mixture on each rank, pass split='members'."
        )
    members = ranks.gather(own_members)
    with ranks.failing_together():
        if split == "draws":
            draws = _dealt(posterior.draws(num_samples, generator, antithetic), ranks)
        else:
            draws = _member_draws(posterior, members, ranks, num_samples, generator, antithetic)
        averager.add(draws, runner)
    own = [_moved(average, "cpu") for average in averager.averages]
    device = averager.averages[0].mean.device
    averager.averages = [
        _moved(reduce(Average.merge, [part for part in parts if part.share]), device)
        for parts in zip(*ranks.gather(own), strict=True)
    ]
    return averager.result()


def gather_members(
    swag: SWAG | Sequence[SWAG], group: dist.ProcessGroup | None = None
) -> MultiSWAG:
    """Every rank's collectors as one `MultiSWAG`, in rank order, on every rank.

    The members must share one architecture. Each keeps its own buffers and fixed weights, unless
    it was made with ``save_fixed=False``.
    """
    ranks = Ranks(group)
    with ranks.failing_together():
        own = MultiSWAG(swag if isinstance(swag, Sequence) else [swag]).members
        collectors = [member for member in own if isinstance(member, SWAG)]
        states = [{key: t.cpu() for key, t in m.state_dict().items()} for m in collectors]
    weights = collectors[0].weights
    # One copy serves all members, and shields them from further training of the original.
    network = copy_network(weights.network)
    members = []
    for state in (state for part in ranks.gather(states) for state in part):
        members.append(SWAG(network, collectors[0].rank, list(weights.layout.shapes)))
        members[-1].load_state_dict(state)
        members[-1].weights.bn_rows = weights.bn_rows
    return MultiSWAG(members)


def _probe(posterior: NetworkPosterior, members: int) -> Tensor:
    """Parts of a draw from each Gaussian and of a restart, on which equal posteriors agree."""
    noise = torch.Generator(posterior.weights.reference().device).manual_seed(0)
    values = []
    for draw in posterior.draws(2 * members, noise):
        values += draw.flat[:: len(draw.flat) // 1024 + 1].tolist()
        spreads = tree_leaves((draw.share, draw.tuning.temperature, draw.tuning.noise))
        values += [spread or 0.0 for spread in spreads]
    return torch.tensor(values, device="cpu")


def _dealt(draws: Iterable[Draw], ranks: Ranks) -> Iterator[Draw]:
    """This rank's turns. Making the others' draws too keeps the random stream of one process."""
    for number, draw in enumerate(draws):
        if number % ranks.size == ranks.own:
            yield draw
    if number < ranks.own:
        # No draw is left for this rank, which needs a pass all the same to line up the targets.
        yield replace(draw, share=0.0)


def _member_draws(
    posterior: NetworkPosterior,
    members: list[int],
    ranks: Ranks,
    num_samples: int,
    generator: torch.Generator | None,
    antithetic: bool,
) -> Iterator[Draw]:
    own, before = members[ranks.own], sum(members[: ranks.own])
    each, extra = divmod(num_samples, sum(members))
    count = max(1, each * own + min(max(extra - before, 0), own))
    # Ranks are often seeded alike, and their members must not share their noise.
    seed = draw_seed(generator) + ranks.own
    noise = torch.Generator(posterior.weights.reference().device).manual_seed(seed)
    for draw in posterior.draws(count, noise, antithetic):
        yield replace(draw, share=draw.share * own / sum(members))


def _moved(average: Average, device: torch.device | str) -> Average:
    fields = {k: v.to(device) if isinstance(v, Tensor) else v for k, v in vars(average).items()}
    return Average(**fields)  # type: ignore[arg-type]
