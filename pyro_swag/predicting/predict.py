"""Averaging predictions over draws: afresh in `predict`, or over a fixed set in a `Predictor`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..core.errors import StateError, SWAGError, TooLargeError, check_count, check_positive
from ..core.files import PathLike, read_state, reading, write_state
from ..core.layout import FlatLayout
from ..core.memory import check_memory
from ..core.mixture import Empirical, Mixture
from ..core.private import quiet_vmap, runs_as_written, tree_map_only
from ..core.randomness import spawn_generator
from ..core.validation import unvalidated
from ..guides.flat_guide import FlatGuide
from ..networks import likelihoods
from ..networks.averaging import Averager, streamed_scores
from ..networks.batches import Batch, Unpack, forward_of
from ..networks.draws import Draw, Drawing, Tuning
from ..networks.evaluation import DrawRunner, check_outputs, likelihood_for, select
from ..networks.likelihoods import Categorical, Likelihood, LikelihoodLike, mean_and_variance
from ..networks.posterior import NetworkPosterior
from ..networks.prediction import Prediction
from ..networks.tape import Tape
from ..networks.weights import NetworkWeights, copy_network, named_tensors
from .guide_posterior import GuidePosterior, ModelNetwork, ModelWeights

#: Each draw costs a forward pass, and this many already leave an error of 0.1% of a spread.
MOST_DRAWS = 1_000_000


def predict(
    posterior: NetworkPosterior | FlatGuide,
    inputs: Any,
    likelihood: LikelihoodLike | None = None,
    num_samples: int = 30,
    bn_data: Any = None,
    generator: torch.Generator | None = None,
    *,
    targets: Any = None,
    keep_draws: bool = False,
    scores_only: bool = False,
    antithetic: bool = False,
    differentiable: bool = False,
    batch_size: int | None = None,
    unpack: Unpack | None = None,
) -> Prediction:
    """Average a network's predictive distributions over draws of its weights.

    Memory does not grow with the number of draws, each draw serves all batches, and the network
    is left exactly as it was. For outputs that cannot be averaged, such as generated text, use
    the posterior's `networks`.

    Args:
        posterior: A `SWAG` collector, one of its variants, a `MultiSWAG`, a baseline, or a fitted
            guide whose model observes one site.
        inputs: A tensor, array, table, tuple or dict, or a loader of those. For a guide, each
            batch is the model's arguments. Targets found in the batches are scored.
        likelihood: ``"categorical"``, ``"bernoulli"``, ``"multilabel"``, ``"gaussian"``, an
            object from `pyro_swag.likelihoods`, or a function from outputs to a distribution.
            By default, the one that the posterior was tuned or trained with, or that class labels
            in the batches imply. A guide's model has its own.
        num_samples: How many weight draws to average.
        bn_data: Training inputs, or a subset, to refresh BatchNorm statistics for each draw. The
            posterior remembers them until it is saved. False keeps the network's statistics.
        generator: The source of randomness; by default torch's global one.
        targets: Targets for all the inputs, to get `Prediction.log_density`.
        keep_draws: Also keep each draw's predictions, which memory then grows with.
        scores_only: For a categorical likelihood with many classes, as of a language model. The
            result has only `log_density`, `nll`, `entropy` and `mutual_information`, and memory
            is that of a few batches' logits, however many batches there are.
        antithetic: Draw in pairs mirrored through the mean.
        differentiable: Keep the graph from the inputs to the result.
        batch_size: Split the inputs and `bn_data` into batches of at most this many rows.
        unpack: A function from a batch to ``(inputs, targets)``, for unusual batches.
    """
    posterior = as_posterior(posterior, likelihood, bn_data)
    check_draws(num_samples)
    weights = posterior.weights
    batches = weights.batches("inputs", inputs, unpack=unpack, batch_size=batch_size)
    runner = DrawRunner(bn_data, unpack, batch_size)
    model = likelihood_for(posterior, likelihood, batches, runner.rows(weights), targets=targets)
    if scores_only:
        if keep_draws or differentiable or not isinstance(model, Categorical):
            raise SWAGError(
                "scores_only needs a categorical likelihood, and excludes keep_draws and "
                "differentiable. Leave it out: a full prediction has the same scores."
            )
        again = _repeatable(posterior, num_samples, generator, antithetic)
        return streamed_scores(again, runner, batches, model, targets)  # type: ignore[return-value]
    averager = Averager(batches, model, targets, keep_draws)
    draws = posterior.draws(num_samples, generator, antithetic)
    with torch.set_grad_enabled(differentiable):
        if differentiable:  # The backward pass needs every draw, so they cannot share one buffer.
            averager.add((replace(draw, flat=draw.flat.clone()) for draw in draws), runner)
        elif hasattr(posterior, "average"):  # A `Predictor`.
            posterior.average(averager, runner)
        else:
            averager.add(draws, runner)
        return averager.result()


def as_posterior(posterior: Any, likelihood: Any = None, bn_data: Any = None) -> NetworkPosterior:
    """A collector or baseline as it is, and a guide as a posterior over its model's latents."""
    if isinstance(posterior, NetworkPosterior):
        return posterior
    if not isinstance(posterior, FlatGuide):
        raise SWAGError(
            "Expected a SWAG collector, a network baseline or an AutoSWAG guide, not a "
            f"{type(posterior).__name__}. For any other Pyro guide, use FastPredictive."
        )
    if likelihood is not None or (bn_data is not None and bn_data is not False):
        raise SWAGError(
            "A guide's model has its own likelihood, and the guide its own BatchNorm statistics. "
            "Leave out likelihood and bn_data."
        )
    return GuidePosterior(posterior)


def check_draws(num_samples: int) -> int:
    if check_count("num_samples", num_samples) > MOST_DRAWS:
        raise TooLargeError(
            f"num_samples is {num_samples:,}, and each draw runs the network. The limit is "
            f"{MOST_DRAWS:,}; a few dozen are usually enough."
        )
    return num_samples


def _repeatable(
    posterior: NetworkPosterior, count: int, generator: torch.Generator | None, antithetic: bool
) -> Callable[[], Iterator[Draw]]:
    """A function that gives the same draws at each call."""
    generator = generator or spawn_generator(None, posterior.weights.reference().device)
    start = generator.get_state()
    return lambda: posterior.draws(count, generator.set_state(start), antithetic)


_KIND = "Predictor"
#: A `Predictor` runs as many draws at once as keep their largest tensor within this many bytes.
#: Larger tensors fall out of the processor's cache, and then one draw at a time is as fast.
GROUP_BYTES = 8 << 20


class Predictor(NetworkPosterior):
    """Draws weights and refreshes BatchNorm once, so that each call costs only forward passes.

    It holds `num_samples` copies of the collected weights, and gives the same answer to the same
    input. Where it can, it runs the draws together, and then the layers before the first collected
    weight run only once. The arguments are those of `predict`.
    """

    def __init__(
        self,
        posterior: NetworkPosterior | FlatGuide,
        likelihood: LikelihoodLike | None = None,
        num_samples: int = 30,
        bn_data: Any = None,
        generator: torch.Generator | None = None,
        *,
        antithetic: bool = False,
        batch_size: int | None = None,
        unpack: Unpack | None = None,
    ) -> None:
        posterior = as_posterior(posterior, likelihood, bn_data)
        self.weights, self.tuning, self.unpack = posterior.weights, posterior.tuning, unpack
        like = self.weights.reference()
        size = check_draws(num_samples) * self.weights.layout.size * like.element_size()
        cure = "Keep fewer, or use predict(), which streams over draws."
        check_memory(size, like.device, f"Keeping num_samples={num_samples:,} draws", cure)
        runner = DrawRunner(bn_data, unpack, batch_size)
        self.likelihood = likelihood_for(posterior, likelihood, runner.rows(self.weights))
        with torch.inference_mode(False):
            draws = posterior.draws(num_samples, generator, antithetic)
            self._stacks = list(stack_draws(draws, runner))

    def __call__(self, inputs: Any, **options: Any) -> Prediction:
        """Predict, with any of `predict`'s keyword-only options."""
        return predict(self, inputs, **{"unpack": self.unpack, **options})

    def average(self, averager: Averager, runner: DrawRunner) -> None:
        """Run every draw for `predict`, several at once where that is possible."""
        for stack in self._stacks:
            stack.add_to(averager, runner)

    def tune(self, *args: Any, **kwargs: Any) -> Tuning:
        raise SWAGError("A Predictor's draws are fixed. Tune the posterior, then make a new one.")

    def to_module(self) -> nn.Module:
        """An ordinary module that maps the network's inputs to ``(mean, variance)``.

        It is a copy, in eval mode, that `torch.export` and ONNX can take. Its results are the
        `mean` and `variance` of this predictor's `Prediction`.
        """
        with torch.inference_mode(False):
            return PredictorModule(self._stacks, self.likelihood)

    def save(self, path: PathLike, *, save_fixed: bool = True) -> None:
        """Write the draws, their statistics, the tuning and the likelihood to one file.

        Args:
            save_fixed: Save the weights that were not collected too. Turn it off for a large
                frozen network that you restore yourself.
        """
        members = [stack.weights for stack in self._stacks]
        firsts = map(members.index, members)
        state: dict[str, Any] = {
            "likelihood": self.likelihood.name,
            "likelihood_options": likelihoods.options_of(self.likelihood),
            # A member's restarts are a stack of their own, which refers to its first stack.
            "stacks": [
                {**stack.state(save_fixed and first == number), "first": first}
                for number, (stack, first) in enumerate(zip(self._stacks, firsts, strict=True))
            ],
        }
        if isinstance(self.weights.network, ModelNetwork):
            state["model"] = self.weights.network.state()
        write_state(path, _KIND, state)

    @classmethod
    def load(
        cls,
        path: PathLike,
        net: Callable | Sequence[nn.Module],
        likelihood: LikelihoodLike | None = None,
        *,
        unpack: Unpack | None = None,
    ) -> Self:
        """The predictor that `save` wrote. It needs no collector and no training data.

        Args:
            net: A network of the same architecture, which is not changed. For a mixture of
                different architectures, a list with one for each member. For a predictor of a
                guide, the Pyro model.
            likelihood: Needed only if the saved one holds a function, which no file can.
            unpack: As for `predict`.
        """
        state = read_state(path, _KIND)
        predictor = cls.__new__(cls)
        with reading():
            saved = state["stacks"]
            if "model" in state:
                net = ModelNetwork.from_state(state["model"], net)
                likelihood = ModelWeights.likelihood
            firsts = [part.get("first", number) for number, part in enumerate(saved)]
            members = sorted(set(firsts))
            networks: Any = net if isinstance(net, list | tuple) else [net] * len(members)
            if len(networks) != len(members):
                raise StateError(
                    f"The saved predictor has {len(members)} members, and {len(networks)} networks "
                    "were given. Give one for each, or one that serves them all."
                )
            own = {n: _saved_weights(saved[n], networks[k]) for k, n in enumerate(members)}
            predictor._stacks = list(map(DrawStack.from_state, saved, [own[n] for n in firsts]))
            first = predictor._stacks[0]
            if likelihood is None:
                name, options = state["likelihood"], state["likelihood_options"]
                likelihood = likelihoods.likelihood_from(name, options)
        predictor.weights, predictor.tuning = first.weights, first.tuning
        predictor.likelihood, predictor.unpack = likelihoods.as_likelihood(likelihood), unpack
        return predictor

    def _draws(self, wanted: Drawing) -> Iterator[Draw]:
        return (stack.draw(number) for stack in self._stacks for number in range(len(stack)))

    def distribution(self, *, tuning: Tuning | None = None) -> Mixture:
        """Its draws, as a distribution over the flat weights."""
        if any(stack.weights is not self.weights for stack in self._stacks):
            raise SWAGError(
                "This Predictor mixes several networks, so one model cannot serve its draws. "
                "Use the mixture that it was made from."
            )
        parts = [torch.stack([s.draw(n).flat for n in range(len(s))]) for s in self._stacks]
        return Mixture(list(map(Empirical, parts)), [s.share * len(s) for s in self._stacks])

    def _known_likelihood(self) -> Likelihood:
        return self.likelihood


@dataclass(eq=False)
class DrawStack:
    """Draws that have the same network, tuning and share of the average.

    `vmap` runs whatever does not depend on a stacked tensor only once. So the layers before the
    first collected weight cost one pass for all draws.

    Attributes:
        stacked: The chosen weights, and the buffers that differ between draws, with draws first.
        shared: The other buffers.
    """

    weights: NetworkWeights
    stacked: dict[str, Tensor]
    shared: dict[str, Tensor]
    share: float
    tuning: Tuning
    train_modules: tuple[type, ...] = ()
    #: How many draws run together, by the order of magnitude of the inputs.
    _group_sizes: dict[tuple[int, ...], int] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return next(iter(self.stacked.values())).shape[0]

    def draw(self, number: int) -> Draw:
        buffers = {**self.shared, **self.own_values(number)}
        flat = torch.cat([buffers.pop(name).reshape(-1) for name in self.weights.layout.shapes])
        return Draw(self.weights, flat, self.share, self.tuning, False, buffers, self.train_modules)

    def own_values(self, draws: int | slice) -> dict[str, Tensor]:
        return {name: values[draws] for name, values in self.stacked.items()}

    def check_portable(self, action: str) -> None:
        """Refuse draws that are more than values for a plain network's tensors."""
        if not self._is_plain():
            raise SWAGError(
                f"Draws of MC dropout, of a linearised network or of sharded weights cannot be "
                f"{action}, because they are more than values for an ordinary network's weights. "
                "Make the Predictor where it is used, or from a SWAG on an unsharded network."
            )

    def add_to(self, averager: Averager, runner: DrawRunner) -> None:
        """Run every draw on every batch of `averager`."""
        network, likelihood = self.weights.network, averager.likelihood
        # A hook that keeps what it sees would be left with `vmap`'s tensors, useless outside it.
        is_stackable = self._is_plain() and not isinstance(network, ModelNetwork)
        if len(self) == 1 or not is_stackable or not runs_as_written(network):
            averager.add(map(self.draw, range(len(self))), runner)
            return
        spread = self.tuning.spread(likelihood)
        for number, batch in enumerate(averager.batches):
            for selected, count in self._outputs(batch, likelihood):
                selected = runner.gathered(selected)
                averager.add_outputs(number, batch, selected, self.share, spread, count)

    def state(self, save_fixed: bool) -> dict[str, Any]:
        self.check_portable("saved")
        fixed = {**self.weights.fixed(), **self.weights.overrides}
        lasting = {*fixed, *self.weights.layout.shapes}  # Not the buffers that torch never saves.
        return {
            "layout": self.weights.layout.state(),
            "network": self.weights.notes(),
            "stacked": {name: values for name, values in self.stacked.items() if name in lasting},
            "shared": {name: value for name, value in self.shared.items() if name in lasting},
            "fixed": fixed if save_fixed else None,
            "share": self.share,
            "tuning": asdict(self.tuning),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], weights: NetworkWeights) -> "DrawStack":
        if len({len(values) for values in state["stacked"].values()}) != 1:
            raise StateError("The saved state is damaged: its draws are incomplete.")
        live = named_tensors(weights.network)
        stacked, shared = (
            {name: value.to(live[name], copy=True) for name, value in state[part].items()}
            for part in ("stacked", "shared")
        )
        share = check_positive("The saved share", state["share"])
        return cls(weights, stacked, shared, share, Tuning(**state["tuning"]))

    def _is_plain(self) -> bool:
        return self.weights.is_plain and not self.train_modules

    def _outputs(self, batch: Batch, likelihood: Likelihood) -> Iterator[tuple[Any, int]]:
        """Each group's stacked outputs and size, or else each draw's outputs and zero."""

        def run(*values: Tensor) -> Any:
            own = dict(zip(self.stacked, values, strict=True))
            with self.weights.holding({**self.shared, **own}) as network:
                return select(forward_of(network), batch, likelihood)

        key = tuple(tensor.numel().bit_length() for tensor in batch.tensors())
        size, done = self._group_sizes.get(key) or self._group_size(batch, likelihood), 0
        while size > 1 and done < len(self):
            group = self.stacked if size >= len(self) else self.own_values(slice(done, done + size))
            try:
                with quiet_vmap():
                    stacked = torch.vmap(run)(*group.values())
            except (RuntimeError, ValueError, TypeError):  # As for an LSTM.
                break
            yield stacked, min(size, len(self) - done)
            done += size
        yield from ((run(*self.own_values(draw).values()), 0) for draw in range(done, len(self)))
        # Reached only if the inputs are sound, so any failure was `vmap`'s.
        self._group_sizes[key] = size if done else 1

    def _group_size(self, batch: Batch, likelihood: Likelihood) -> int:
        """Run one draw, to see how much memory each draw of a group would take."""
        with self.weights.holding({**self.shared, **self.own_values(0)}) as network:
            tape = Tape(self.weights, lambda: select(forward_of(network), batch, likelihood))
            check_outputs(tape.result, network, batch, likelihood)
        shared, dependent = tape.largest
        if self.stacked.keys() - self.weights.layout.shapes.keys():  # Statistics differ too.
            dependent = max(shared, dependent)
        # Each group repeats the shared layers, so it may take as much memory as they do anyway.
        return max(1, max(GROUP_BYTES, shared) // dependent)


def _saved_weights(state: dict[str, Any], network: nn.Module) -> NetworkWeights:
    live = named_tensors(NetworkWeights(network, "*").network)
    shapes = {name: values.shape[1:] for name, values in state["stacked"].items()}
    shapes |= {name: value.shape for name, value in state["shared"].items()}
    FlatLayout({n: live[n].shape for n in shapes if n in live}).check_same(FlatLayout(shapes))
    if isinstance(network, ModelNetwork):
        return ModelWeights(network)
    weights = NetworkWeights(network, list(FlatLayout.from_state(state["layout"]).shapes))
    weights.prepare_notes(state)()
    if state["fixed"] is not None:
        weights.overrides = weights.differing(state["fixed"])
    return weights


@torch.no_grad()
def stack_draws(draws: Iterable[Draw], runner: DrawRunner) -> Iterator[DrawStack]:
    """One stack for each run of like draws, with their BatchNorm statistics refreshed."""
    for (weights, share, tuning, train_modules), group in groupby(
        draws, lambda draw: (draw.weights, draw.share, draw.tuning, draw.train_modules)
    ):
        columns: dict[str, list[Tensor]] = {}
        for draw in group:
            with runner.network(draw):
                buffers = weights.buffers()
            chosen = weights.layout.unflatten(draw.flat).items()
            for (name, value), live in zip(chosen, weights.tensors(), strict=True):
                columns.setdefault(name, []).append(value.to(live, copy=True))
            for name, value in buffers.items():
                column = columns.setdefault(name, [])
                column.append(column[0] if column and _is_same(column[0], value) else value)
        stacked, shared = {}, {}
        for name in list(columns):
            column = columns.pop(name)  # One at a time, so that no draw is held twice.
            if name in buffers and all(value is column[0] for value in column):
                shared[name] = column[0]
            else:
                stacked[name] = torch.stack(column)
        yield DrawStack(weights, stacked, shared, share, tuning, train_modules)


def _is_same(first: Tensor, other: Tensor) -> bool:
    """Sparse buffers, such as a graph's edges, are not statistics, and cannot be compared."""
    return first.layout != torch.strided or torch.equal(first, other)


class PredictorModule(nn.Module):
    """Takes the network's inputs, and returns the predictive mean and variance.

    It holds one network for each draw. They share the tensors in which the draws do not differ.
    """

    def __init__(self, stacks: Sequence[DrawStack], likelihood: Likelihood) -> None:
        super().__init__()
        self.likelihood = likelihood
        self.shares = [stack.share for stack in stacks for _ in range(len(stack))]
        self.spreads = [s.tuning.spread(likelihood) for s in stacks for _ in range(len(s))]
        if likelihood.spread_name == "noise" and None in self.spreads:
            raise SWAGError(
                f"The module would have no variance to return. {likelihoods.UNKNOWN_NOISE}"
            )
        self.drawn = nn.ModuleList(_networks(stacks))
        self.requires_grad_(False).eval()

    def forward(self, x: Any = None, *more: Any, **named: Any) -> tuple[Tensor, Tensor]:
        inputs = ((x, *more) if x is not None or more else (), named)
        moments = []
        for network, spread in zip(self.drawn, self.spreads, strict=True):
            # Copies, because a forward that works in place would change the next draw's inputs.
            args, kwargs = tree_map_only(Tensor, torch.clone, inputs)
            moments.append(self._moments(self.likelihood.select(network(*args, **kwargs)), spread))
        pairs = list(zip(self.shares, moments, strict=True))
        mean: Any = sum(share * own for share, (own, _) in pairs)
        variance: Any = sum(share * (noise + (own - mean) ** 2) for share, (own, noise) in pairs)
        return self.likelihood.restore_layout(mean), self.likelihood.restore_layout(variance)

    def _moments(self, selected: Any, spread: Any) -> tuple[Tensor, Tensor]:
        # Checks branch on values, which an exported graph cannot do.
        with unvalidated() if self.likelihood.name == "custom" else nullcontext():
            return mean_and_variance(self.likelihood.distribution(selected, spread))


@torch.no_grad()
def _networks(stacks: Sequence[DrawStack]) -> Iterator[nn.Module]:
    first: dict[NetworkWeights, nn.Module] = {}
    for stack in stacks:
        stack.check_portable("made into a module")
        if stack.weights not in first:
            first[stack.weights] = DrawRunner(bn_data=False).copy(stack.draw(0))
        # Not BatchNorm's counters: some versions of torch cannot export an unused shared tensor.
        tensors = named_tensors(first[stack.weights])
        fixed = {n: t for n, t in tensors.items() if n not in stack.stacked and t.dim()}
        shared = [t for name, t in fixed.items() if _is_same(t, stack.shared.get(name, t))]
        for number in range(len(stack)):
            network = copy_network(first[stack.weights], shared)
            tensors = named_tensors(network)
            for name, value in {**stack.shared, **stack.own_values(number)}.items():
                tensors[name].copy_(value)
            yield network
