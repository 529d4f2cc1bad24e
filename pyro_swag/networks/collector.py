"""The SWAG collector for a plain PyTorch network, and mixtures of collectors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from operator import length_hint
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm.auto import tqdm

from ..core.errors import StateError, SWAGError, check_choice, check_count, warn
from ..core.estimators import VARIANTS, check_collected
from ..core.files import PathLike, Persistent, checked
from ..core.layout import FlatLayout
from ..core.moments import RunningMoments
from ..core.randomness import draw_seed
from ..core.validation import unvalidated
from .batches import Unpack
from .checkpoints import absorb_checkpoints, trained_weights
from .descent import Explorer, Restart, Sizes, annealed, check_restarts
from .draws import Tuning
from .likelihoods import LikelihoodLike, as_likelihood, likelihood_from
from .objective import LossFunction, NetworkLoss
from .optimisers import Adam
from .posterior import PosteriorMixture
from .variants import OWN, Collection, Variant
from .weights import NetworkWeights

#: The share of `explore`'s steps that anneal the mean, and their first rate as a share of the
#: snapshots' standard deviation, which reflects the rate that the network was trained at.
ANNEALING_SHARE, ANNEALING_RATE = 0.1, 0.05


class Collector(Variant):
    """What `SWAG` and `ShardedSWAG` share: taking snapshots, and reading them as any variant."""

    _variant_class: type[Variant] = Variant
    _is_collector = True

    @property
    def rank(self) -> int:
        """How many deviations are kept."""
        return self.moments.rank

    @property
    def num_snapshots(self) -> int:
        """How many snapshots have been collected."""
        return self.moments.count

    def collect(self) -> None:
        """Add the network's current weights as a snapshot."""
        self.collection.cache.clear()
        self.moments.update(self.weights.tensors())
        self.weights.note_snapshot()
        self.weights.overrides = {}
        restarts, self.collection.restarts = self.collection.restarts, []
        self.collection.annealed = None
        if self.collection.tunings or restarts:
            self.collection.tunings.clear()
            warn(
                "A new snapshot changes the posterior, so any restarts, and what tune() chose, "
                f"were dropped. {'Explore and tune' if restarts else 'Tune'} again when collection "
                "is over."
            )

    def variant(self, name: str) -> Variant:
        """These snapshots read as a published estimator, for `predict`, `tune` or `compare`.

        It is centred at their mean, and has no restarts. Nothing is copied. Each variant has its
        own tuning, which is saved with the collector.
        """
        return self._variant_class(self.weights, self.collection, name)

    def _notes(self) -> dict[str, Any]:
        """What a collector saves besides its tensors, as JSON values."""
        tunings = {name: asdict(tuning) for name, tuning in self.collection.tunings.items()}
        return {"variant": self.variant_name, "tunings": tunings, "network": self.weights.notes()}

    def _prepare_notes(self, state: dict[str, Any]) -> Callable[[], None]:
        """Check what `_notes` saved, and return the step that takes it over."""
        tunings = {name: Tuning(**fields) for name, fields in state["tunings"].items()}
        variant_name = check_choice("variant", state["variant"], VARIANTS)
        if "network" not in state and variant_name in tunings:
            tunings[OWN] = tunings[variant_name]  # Up to format 2, the two shared one tuning.
        commit_network = self.weights.prepare_notes(state)
        # Those formats kept the likelihood only with a tuning.
        tuned = next((t for t in tunings.values() if t.likelihood_options is not None), None)

        def commit() -> None:
            self.collection.tunings, self.variant_name = tunings, variant_name
            commit_network()
            if tuned is not None and tuned.likelihood and self.weights.likelihood is None:
                options = tuned.likelihood_options
                self.weights.likelihood = likelihood_from(tuned.likelihood, options, deferred=True)
            self.collection.cache.clear()

        return commit


class SWAG(Collector, Persistent):
    """Fits a Gaussian to the weights that your own training loop visits.

    Call `collect` after each epoch, or any number of steps, once training has settled at a
    constant learning rate, and `explore` when training is over. The collector reads the network
    and never changes it.

    Its statistics follow the network from one device to another. `to`, `cpu` and `double` move or
    convert the statistics alone, which then stay as they were put, in float32 at least.

    Args:
        net: The network, which may be compiled or wrapped for data parallelism.
        rank: How many deviations to keep. Memory is about ``rank + 3`` copies of the weights.
        params: Names, module names or glob patterns of the weights to collect. By default, all
            that require grad. The others keep their current values in every draw.
        likelihood: What the outputs mean, as for `predict`. By default it is taken from the loss
            that `explore` is given, or from `tune`.
        variant: ``"swag"``, ``"diagonal"``, ``"low_rank"``, ``"swa"`` or ``"empirical"``.
        sketch: Summarise the whole trajectory by Frequent Directions, in ``2 * rank`` rows,
            instead of keeping the last `rank` deviations.
        deviation_dtype: Store the deviations in this type, such as ``torch.bfloat16``.
        deviation_device: Store the deviations on this device, such as ``"cpu"``.
        save_fixed: Save the buffers and the weights that are not collected too, so that the
            state predicts the same with a freshly made network. Turn it off for a large frozen
            network that you restore yourself.
    """

    _kind = "SWAG"

    def __init__(
        self,
        net: nn.Module,
        rank: int = 20,
        params: str | Sequence[str] | None = None,
        *,
        likelihood: LikelihoodLike | None = None,
        variant: str = "swag",
        sketch: bool = False,
        deviation_dtype: torch.dtype | None = None,
        deviation_device: torch.device | str | None = None,
        save_fixed: bool = True,
    ) -> None:
        Persistent.__init__(self)
        self.save_fixed = save_fixed
        self._storage: dict[str, Any] = {"deviation_dtype": deviation_dtype}
        self._storage["deviation_device"] = deviation_device
        weights = NetworkWeights(net, params)
        if any(hasattr(tensor, "device_mesh") for tensor in weights.tensors()):
            raise SWAGError(
                "The network's weights are sharded across processes. Use "
                "pyro_swag.integrations.distributed.ShardedSWAG."
            )
        moments = RunningMoments(weights.layout, rank, sketch=sketch, **self._storage)
        moments.check_memory(weights.reference())
        weights.likelihood = None if likelihood is None else as_likelihood(likelihood)
        Variant.__init__(self, weights, Collection(moments, group=group_of(net)), variant)

    @classmethod
    def from_checkpoints(
        cls,
        net: nn.Module,
        paths: PathLike | Iterable[PathLike | Mapping[str, Any]],
        rank: int = 20,
        params: str | Sequence[str] | None = None,
        **options: Any,
    ) -> Self:
        """A collector whose snapshots are the checkpoints of a run that is already over.

        Checkpoints are read one at a time, and no pickled code is run. Buffers and weights that
        are not collected take their values from the last one. `net` itself is never changed.

        Args:
            net: A network with the architecture of the checkpoints, and with their adapters.
            paths: A folder or a glob pattern, which is read in training order; or files, folders
                or state dicts, oldest first. It reads what `torch.save`, safetensors, Lightning
                and Hugging Face's `Trainer` write.
            rank: How many of the last checkpoints shape the low-rank part of the covariance.
            params: The weights to collect, as for `SWAG`. By default, those that require grad
                and any adapters, or all of them if the whole network is frozen.
            options: The other options of `SWAG`, such as ``variant``.
        """
        swag = cls(net, rank, trained_weights(net) if params is None else params, **options)
        absorb_checkpoints(paths, swag.weights, swag.moments)
        check_collected(swag.moments, swag.variant_name)
        return swag

    def explore(
        self,
        loader: Iterable,
        loss_fn: LossFunction,
        epochs: int = 20,
        *,
        restarts: int | None = None,
        unpack: Unpack | None = None,
        group: Any = None,
        progress: bool = True,
    ) -> Self:
        """Add restarts, which make the draws disagree where there are no data. Returns `self`.

        Each restart adds noise to the mean weights, and trains them briefly at a falling rate.
        Those that do not recover are dropped, and half of all draws then come from the others.
        This also anneals the mean, as one more centre for `tune` to choose from.

        Earlier restarts and the collector's tuning are replaced, and the network is not changed.
        Ctrl-C keeps the restarts that have ended.

        Args:
            loader: Training batches of inputs and targets.
            loss_fn: Maps ``(outputs, targets)`` to a scalar loss.
            epochs: The cost of all this, in epochs. As many as training took is a good choice.
            restarts: How many to run: by default 3, or 15 for a network that is small enough to
                run them side by side. Another number changes the cost in proportion.
            unpack: As for `predict`.
            group: The processes that each have a part of the rows, and call this together. By
                default, those of the `DistributedDataParallel` that the collector was made from.
        """
        check_count("epochs", epochs)
        check_restarts(restarts, self.weights.reference(), self.weights.layout.size)
        self._check_ready()
        loss = NetworkLoss(self.weights, loader, loss_fn, unpack, group or self.collection.group)
        batches = length_hint(loader) or sum(1 for _ in loss.epoch())
        self._explore(loss, epochs * batches, restarts, progress)
        return self

    @torch.inference_mode(False)
    def _explore(self, loss: NetworkLoss, steps: int, count: int | None, progress: bool) -> None:
        steps, seed = loss.agreed([steps, draw_seed()])
        loss.keep_bn_rows()
        mean, annealing = self.moments.mean, max(1, round(ANNEALING_SHARE * steps))
        sizes = Sizes.of(mean, self.weights.layout)
        rates = ANNEALING_RATE * self.moments.variance.sqrt()
        explorer = Explorer(loss, mean, sizes, steps - annealing, count, loss.has_labels(mean))
        found: list[Restart] = []
        total = annealing + explorer.total_steps
        try:
            # A restart that diverges is dropped, so a distribution in the loss must not object.
            with unvalidated(), tqdm(total=total, desc="restarts", disable=not progress) as bar:
                centre = annealed(loss, mean[None], Adam(rates), annealing, bar.update)[0]
                found.extend(explorer.run(torch.Generator("cpu").manual_seed(seed), bar.update))
        except KeyboardInterrupt:
            count = len(found or self.collection.restarts)
            warn(f"Interrupted: the collector has {count} restarts.")
            if not found:
                return
        self.collection.restarts = found
        self.collection.annealed = centre if centre.isfinite().all() else None
        self.collection.tunings.pop(OWN, None)
        self.collection.cache.clear()

    def extra_repr(self) -> str:
        size = self.weights.layout.size
        counts = f"num_snapshots={self.num_snapshots}, num_restarts={self.num_restarts}"
        return f"weights={size:,}, rank={self.rank}, {counts}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Serves `to`, `cpu`, `double` and the like, for the collector's own tensors only."""
        self.moments.convert(fn, self.weights.reference())
        self.collection.follow_moments()
        device, overrides = self.moments.mean.device, self.weights.overrides
        self.weights.overrides = {name: tensor.to(device) for name, tensor in overrides.items()}
        return self

    def _state(self) -> dict[str, Any]:
        return {
            **self._notes(),
            "moments": self.moments.state(),
            "restarts": [list(restart) for restart in self.collection.restarts],
            "annealed": self.collection.annealed,
            "fixed": self.weights.fixed() | self.weights.overrides if self.save_fixed else None,
        }

    def _prepare_load(self, state: dict[str, Any]) -> Callable[[], None]:
        self.weights.layout.check_same(FlatLayout.from_state(state["moments"]["layout"]))
        overrides = {} if state["fixed"] is None else self.weights.differing(state["fixed"])
        storage = {**self._storage, "device": self.moments.device, "dtype": self.moments.dtype}
        saved = state["moments"]
        if saved["rows"].dtype != saved["mean"].dtype:
            storage["deviation_dtype"] = storage["deviation_dtype"] or saved["rows"].dtype
        moments = RunningMoments.from_state(saved, **storage)
        live, restarts = self.weights.fixed(), []
        for point, own in state.get("restarts", ()):
            buffers = {name: checked(buffer, live[name]) for name, buffer in own.items()}
            restarts.append(Restart(checked(point, moments.mean), buffers))
        centre = state.get("annealed")
        centre = None if centre is None else checked(centre, moments.mean)
        commit_notes = self._prepare_notes(state)

        def commit() -> None:
            self.collection.moments, self.weights.overrides = moments, overrides
            self.collection.restarts, self.collection.annealed = restarts, centre
            commit_notes()

        return commit


class MultiSWAG(PosteriorMixture, Persistent):
    """A mixture of collectors from independent training runs (Wilson and Izmailov, 2020).

    It serves `predict`, `tune`, `compare`, `save` and `load` as one collector does.
    """

    _kind = "MultiSWAG"
    _tuning: Tuning
    _tuned_at: list[tuple[int, int]]

    def __init__(self, members: Sequence[SWAG]) -> None:
        Persistent.__init__(self)
        self._collectors = list(members)
        if not all(isinstance(member, SWAG) for member in self._collectors):
            raise SWAGError("MultiSWAG takes SWAG collectors. For Pyro models, use AutoMultiSWAG.")
        PosteriorMixture.__init__(self, self._collectors)

    @property
    def tuning(self) -> Tuning:
        if self._tuned_at != self._counts() and self._tuning != Tuning():
            self._tuning = Tuning()
            warn("New snapshots or restarts have reset what tune() chose. Tune again.")
        return self._tuning

    @tuning.setter
    def tuning(self, tuning: Tuning) -> None:
        self._tuning, self._tuned_at = tuning, self._counts()

    def sample(self, n: int = 1, generator: torch.Generator | None = None) -> Tensor:
        """`n` draws of the flat weights, each from a member chosen at random."""
        return self.distribution().draw(check_count("The number of draws", n), generator)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Serves `to`, `cpu`, `double` and the like."""
        for member in self._collectors:
            member._apply(fn)
        return self

    def _counts(self) -> list[tuple[int, int]]:
        return [(member.num_snapshots, member.num_restarts) for member in self._collectors]

    def _state(self) -> dict[str, Any]:
        return {"members": [m._state() for m in self._collectors], "tuning": asdict(self.tuning)}

    def _prepare_load(self, state: dict[str, Any]) -> Callable[[], None]:
        if len(state["members"]) != len(self.members):
            raise StateError(
                f"The saved mixture has {len(state['members'])} members, and this one has "
                f"{len(self.members)}. Make a MultiSWAG with as many collectors."
            )
        pairs = zip(self._collectors, state["members"], strict=True)
        commits = [member._prepare_load(saved) for member, saved in pairs]
        tuning = Tuning(**state["tuning"])

        def commit() -> None:
            for commit_member in commits:
                commit_member()
            self.tuning = tuning

        return commit


def group_of(net: nn.Module) -> Any:
    """The processes of a `DistributedDataParallel` wrapper, which may be compiled."""
    wrapper = getattr(net, "_orig_mod", net)
    return wrapper.process_group if isinstance(wrapper, DistributedDataParallel) else None
