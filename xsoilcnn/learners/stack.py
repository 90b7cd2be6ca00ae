"""The stack: a weighted mean of several models, with its residuals kriged.

Users call those models the stack's members. Here they are `learners`, and a `Member` is what one seed of the whole
stack learned: a part for each learner, a kriged surface for each target, and the weights in its `info`.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from xsoilcnn._core.checks import as_integer, join_names, require_choice, require_known
from xsoilcnn._core.formats import digest
from xsoilcnn._core.groups import split_groups_evenly
from xsoilcnn.geo.geodesy import Space
from xsoilcnn.learners.blending import blend, blend_weights, kriging_weight
from xsoilcnn.learners.cnn import CNN
from xsoilcnn.learners.forest import ContextForest, RandomForest
from xsoilcnn.learners.inputs import Patches, Tile
from xsoilcnn.learners.inspector import Inspector
from xsoilcnn.learners.kriging import Surface
from xsoilcnn.learners.protocol import WHOLE_MODEL, Engine, Learner, Member, RmseChange, map_cost
from xsoilcnn.learners.registry import as_learner, family_class

DEFAULT_FOREST = ContextForest(n_estimators=50)
# A stack of these names and families, in this order, is the default pair. Its parameters do not list them.
DEFAULT_FAMILIES = {"cnn": CNN.family, "forest": ContextForest.family}
DEFAULT_PART_NAMES = ("cnn", "context_forest", "forest_and_cnn")
BLEND = "blend"
PLAIN_FOREST = "plain_forest"
# Rows of the comparison, and prefixes of stored arrays.
RESERVED_NAME = re.compile(rf"{WHOLE_MODEL}|{BLEND}|{PLAIN_FOREST}|kriging\d*")

# A few weights need no more rows than this.
MAX_INNER_ROWS = 6000
# An inner fold with fewer training rows would tell nothing.
MIN_INNER_ROWS = 8
# Many targets share the trees of two, or a model of every depth and property would take a gigabyte.
MIN_TREES_PER_TARGET = 10


@dataclass(frozen=True, init=False)
class Stack(Learner):
    """A weighted mean of several models, plus smooth kriging of its residuals.

    By default the models are a CNN and a context forest, which is ``model="auto"``. The weights are non-negative and
    sum to 1 for each target. To learn them, and how much kriging to add, each seed cross-validates within its own
    training rows, in the design's groups. Rows that score the stack therefore never choose its weights. The weaker the
    evidence, the nearer to even the weights stay.

    In a search, a member's hyperparameters are named like ``cnn__dropout`` and ``forest__n_estimators``.

    Parameters
    ----------
    cnn : CNN, optional
        Replaces the member called "cnn", which is ``CNN.with_context()`` by default.
    forest : ContextForest, optional
        Replaces the member called "forest", which is ``ContextForest(n_estimators=50)`` by default.
    kriging : bool, default True
        Whether residuals may be kriged. Without it, a prediction depends on the predictors alone.
    inner_folds : int, default 3
        The number of folds that choose the weights.
    max_channels : int, default 64
        Of more encoded predictors than this, the members get those that a first context forest finds most useful.
    members : mapping of str to Learner, str or scikit-learn regressor, optional
        One or more models by name, in place of the default two. Each is a configuration, a registered name, or a
        regressor. A name must be a Python identifier with no double underscore, and none at its end.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> xs.Stack().changed({"forest__n_estimators": 20}).forest.n_estimators
    20

    Stack a forest and a linear model, and compare them with the result:

    >>> from sklearn.linear_model import Ridge
    >>> stack = xs.Stack(members={"forest": xs.ContextForest(10), "ridge": Ridge()})
    >>> cube, profiles = xs.example_landscape(48, 200)
    >>> model = cube.dsm.fit(profiles, "soc_stock", model=stack, windows=3, n_seeds=1, seeds=1)
    >>> list(model.comparison().loc["soc_stock"].index)
    ['plain_forest', 'forest', 'ridge', 'blend', 'stack']
    """

    family: ClassVar[str] = "auto"

    members: dict[str, Learner]
    kriging: bool
    inner_folds: int
    max_channels: int

    def __init__(
        self,
        cnn: CNN | None = None,
        forest: ContextForest | None = None,
        kriging: bool = True,
        inner_folds: int = 3,
        max_channels: int = 64,
        *,
        members: Mapping[str, Any] | None = None,
    ) -> None:
        if members is None:
            members = {"cnn": CNN.with_context(), "forest": DEFAULT_FOREST}
        learners = _as_learners(members)
        if cnn is not None:
            _replace_member(learners, "cnn", cnn, CNN)
        if forest is not None:
            _replace_member(learners, "forest", forest, ContextForest)
        require_choice("kriging", kriging, [True, False])
        self._set_fields(
            members=learners,
            kriging=bool(kriging),
            inner_folds=as_integer("inner_folds", inner_folds, 2),
            max_channels=as_integer("max_channels", max_channels),
        )

    def __hash__(self) -> int:
        return hash((*self.members, self.kriging, self.inner_folds, self.max_channels))

    @property
    def cnn(self) -> Learner:
        """The member called "cnn"."""
        return self._member("cnn")

    @property
    def forest(self) -> Learner:
        """The member called "forest"."""
        return self._member("forest")

    def _member(self, name: str) -> Learner:
        if name not in self.members:
            raise AttributeError(f"This stack has no member {name!r}. Its members are {join_names(self.members)}.")
        return self.members[name]

    @property
    def _families(self) -> dict[str, str]:
        return {name: learner.family for name, learner in self.members.items()}

    @property
    def _is_default_pair(self) -> bool:
        return list(self._families.items()) == list(DEFAULT_FAMILIES.items())

    # What it reads.

    @property
    def used_windows(self) -> tuple[int, ...]:
        by_learner = [learner.used_windows for learner in self.members.values()]
        if not all(by_learner):
            return ()
        return tuple(sorted(set().union(*by_learner)))

    @property
    def reads_coordinates(self) -> bool:
        return self.kriging or any(learner.reads_coordinates for learner in self.members.values())

    @property
    def mean_windows(self) -> tuple[int, ...]:
        # Patches remember one set of means, so the learners share the set that reaches farthest.
        by_learner = [learner.mean_windows for learner in self.members.values()]
        return max(by_learner, key=lambda windows: (max(windows, default=0), len(windows)))

    @property
    def cell_window(self) -> int:
        # A learner that averages over other windows than the shared ones needs the cells behind them.
        sides = [
            learner.cell_window if learner.mean_windows == self.mean_windows else learner.used_windows[-1]
            for learner in self.members.values()
        ]
        return max(sides)

    def wanted_windows(self, widest: int) -> tuple[int, ...]:
        return tuple(window for learner in self.members.values() for window in learner.wanted_windows(widest))

    def adapted(self, windows: tuple[int, ...]) -> Self:
        return replace(self, members={name: learner.adapted(windows) for name, learner in self.members.items()})

    # Its hyperparameters, and how they are stored.

    def parameters(self) -> dict[str, Any]:
        return self._flatten({name: learner.parameters() for name, learner in self.members.items()})

    def stored_parameters(self) -> dict[str, Any]:
        return self._flatten({name: learner.stored_parameters() for name, learner in self.members.items()})

    def _flatten(self, by_learner: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """Return the stack's hyperparameters, followed by those of its learners as ``name__parameter``."""
        flat: dict[str, Any] = {} if self._is_default_pair else {"members": self._families}
        flat.update(kriging=self.kriging, inner_folds=self.inner_folds, max_channels=self.max_channels)
        for name, parameters in by_learner.items():
            flat.update({f"{name}__{key}": value for key, value in parameters.items()})
        return flat

    def stored_estimators(self) -> dict[str, Any] | None:
        by_name = {
            name: learner.stored_estimators() for name, learner in self.members.items() if learner.has_estimators
        }
        return by_name or None

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        return cls.from_stored(parameters)

    @classmethod
    def from_stored(cls, parameters: Mapping[str, Any], estimators: Any = None) -> Self:
        estimators = estimators or {}
        learners = {
            name: family_class(family).from_stored(_learner_parameters(parameters, name), estimators.get(name))
            for name, family in parameters.get("members", DEFAULT_FAMILIES).items()
        }
        return cls(members=learners, **_stack_parameters(parameters))

    def changed(self, changes: Mapping[str, Any]) -> Self:
        if "members" in changes:
            raise ValueError("A search cannot change a stack's members. To try several sets, pass a list of stacks.")
        require_known(changes, self.parameters(), "hyperparameter")
        learners = {name: learner.changed(_learner_parameters(changes, name)) for name, learner in self.members.items()}
        return replace(self, members=learners, **_stack_parameters(changes))

    @property
    def digest(self) -> str:
        if self._is_default_pair:
            return super().digest
        # The parameters of a scikit-learn estimator need not be JSON, and do not tell all of it.
        learner_digests = [(name, learner.digest) for name, learner in self.members.items()]
        return digest(self.family, self.kriging, self.inner_folds, self.max_channels, learner_digests)[:16]

    # Training.

    def fit(self, patches: Patches, targets: np.ndarray, groups: np.ndarray, seed: int) -> Member:
        patches = _with_shared_means(patches, self.mean_windows)
        arrays = {}
        if patches.n_channels > self.max_channels:
            arrays["kept"] = self._most_useful_channels(patches, targets)
            patches = patches.select_channels(arrays["kept"])
        places = _as_places(patches.coordinates, patches.on_sphere)

        folds = self._cross_validate(patches, targets, groups, seed)
        parts = self._fit_learners(patches, targets, groups, seed)
        in_sample = self._predict_learners(parts, patches, targets.shape[1])

        weights_by_target = []
        kriging_weights = []
        n_knots = 0
        for target, observed in enumerate(targets.T):
            weights, amount = self._learn_weights(folds, target, observed, groups, places)
            weights_by_target.append(weights)
            kriging_weights.append(amount)
            if amount > 0:
                residuals = observed - blend(in_sample[:, :, target], weights)
                surface = _krige(residuals, places).scaled(amount)
                arrays.update({f"kriging{target}.{name}": values for name, values in surface._asdict().items()})
                n_knots += len(surface.weights)

        info: dict[str, Any] = {
            "weights": dict(zip(self.members, np.transpose(weights_by_target).tolist(), strict=True)),
            "kriging_weight": kriging_weights,
            **_total_sizes(list(parts.values()), n_knots),
            "on_sphere": patches.on_sphere,
        }
        if self._is_default_pair:
            info["cnn_weight"] = info["weights"]["cnn"]
        packed = Member.from_parts(seed, parts)
        return replace(packed, arrays=packed.arrays | arrays, info=info | packed.info)

    def _most_useful_channels(self, patches: Patches, targets: np.ndarray) -> np.ndarray:
        """Return the positions of the `max_channels` channels that a context forest gains most from."""
        forests = [learner for learner in self.members.values() if isinstance(learner, ContextForest)]
        forest = forests[0] if forests else DEFAULT_FOREST.adapted(self.used_windows)
        # Every seed keeps the same channels, so that they can share their work on a map.
        usefulness = forest.usefulness(patches, targets, seed=0)
        ranking = np.argsort(-usefulness, kind="stable")
        return np.sort(ranking[: self.max_channels])

    def _cross_validate(
        self, patches: Patches, targets: np.ndarray, groups: np.ndarray, seed: int
    ) -> list["_InnerFold"]:
        """Train the learners on each inner fold that has enough rows of every target."""
        rng = np.random.default_rng(seed)
        rows = np.sort(rng.permutation(len(targets))[:MAX_INNER_ROWS])
        fold_of_row = split_groups_evenly(groups[rows], self.inner_folds, rng)
        folds = []
        for fold in np.unique(fold_of_row):
            train = rows[fold_of_row != fold]
            held_out = rows[fold_of_row == fold]
            if np.isfinite(targets[train]).sum(axis=0).min() < MIN_INNER_ROWS:
                continue
            parts = self._fit_learners(patches.subset(train), targets[train], groups[train], seed)
            scored = np.concatenate([train, held_out])
            predictions = np.full((len(parts), *targets.shape), np.nan)
            predictions[:, scored] = self._predict_learners(parts, patches.subset(scored), targets.shape[1])
            folds.append(_InnerFold(train, held_out, predictions))
        return folds

    def _fit_learners(self, patches: Patches, targets: np.ndarray, groups: np.ndarray, seed: int) -> dict[str, Member]:
        """Train each learner on the same rows."""
        return {
            name: _with_shared_trees(learner, targets.shape[1]).fit(patches, targets, groups, seed)
            for name, learner in self.members.items()
        }

    def _predict_learners(self, parts: Mapping[str, Member], patches: Patches, n_targets: int) -> np.ndarray:
        """Return the predictions of one seed's learners, with shape (n_learners, n_samples, n_targets)."""
        predictions = []
        for name, learner in self.members.items():
            engine = learner.engine([parts[name]], patches.n_channels, n_targets)
            predictions.append(engine.predict_patches(patches)[0])
        return np.array(predictions, np.float64)

    def _learn_weights(
        self, folds: Sequence["_InnerFold"], target: int, observed: np.ndarray, groups: np.ndarray, places: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Return the learners' weights and the weight of kriging, for one target."""
        out_of_fold = np.full((len(self.members), len(observed)), np.nan)
        for fold in folds:
            out_of_fold[:, fold.held_out] = fold.predictions[:, fold.held_out, target]
        is_known = np.isfinite(observed) & np.isfinite(out_of_fold).all(axis=0)
        weights = blend_weights(out_of_fold[:, is_known], observed[is_known], groups[is_known])
        if not self.kriging:
            return weights, 0.0

        kriged = np.full(len(observed), np.nan)
        for fold in folds:
            train_residuals = observed[fold.train] - blend(fold.predictions[:, fold.train, target], weights)
            kriged[fold.held_out] = _krige(train_residuals, places[fold.train]).at(places[fold.held_out])
        residuals = observed - blend(out_of_fold, weights)
        return weights, kriging_weight(residuals[is_known], kriged[is_known], groups[is_known])

    # Prediction, reports and explanations.

    def engine(self, members: Sequence[Member], n_channels: int, n_targets: int) -> Engine:
        return StackEngine(self, members, n_channels, n_targets)

    def inspector(self) -> type:
        return StackInspector

    def rivals(self) -> dict[str, Learner]:
        return {PLAIN_FOREST: RandomForest(200, features=("centre",))}

    @property
    def part_names(self) -> tuple[str, ...]:
        return DEFAULT_PART_NAMES if self._is_default_pair else (*self.members, BLEND)

    def describe(self, members: Sequence[Member], targets: Sequence[str], rmse_change: RmseChange) -> dict[str, str]:
        labels = ["CNN", "context forest"] if self._is_default_pair else list(self.members)
        weights = _stored_weights(members, list(self.members)).mean(axis=1)
        kriging_weights = np.mean([member.info["kriging_weight"] for member in members], axis=0)
        facts = {}
        for position, target in enumerate(targets):
            shares = [f"{label} {weight:.2f}" for label, weight in zip(labels, weights[:, position], strict=True)]
            sentence = (
                f"{', '.join(shares)}, kriging {kriging_weights[position]:.2f}. "
                f"RMSE {rmse_change(target, WHOLE_MODEL, PLAIN_FOREST)} against a plain forest"
            )
            if self._is_default_pair:
                sentence += f", and {rmse_change(target, 'forest_and_cnn', 'context_forest')} from adding the CNN"
            facts[f"Stack for {target}"] = sentence
        return facts


class _InnerFold(NamedTuple):
    """One inner fold. `predictions` has shape (n_learners, n_samples, n_targets), with NaN for rows outside it."""

    train: np.ndarray
    held_out: np.ndarray
    predictions: np.ndarray


class StackEngine(Engine):
    """The engines of a stack's learners, with each seed's weights and kriged surfaces."""

    def __init__(self, stack: Stack, members: Sequence[Member], n_channels: int, n_targets: int) -> None:
        self._mean_windows = stack.mean_windows
        self._part_names = stack.part_names
        self._on_sphere = members[0].info["on_sphere"]
        self._kept_channels = members[0].arrays.get("kept")
        if self._kept_channels is not None:
            n_channels = len(self._kept_channels)
        self._engines = [
            learner.engine([member.part(name) for member in members], n_channels, n_targets)
            for name, learner in stack.members.items()
        ]
        # The new axis stands for the rows.
        self._weights = _stored_weights(members, list(stack.members)).astype(np.float32)[:, :, None]
        self._surfaces: dict[tuple[int, int], Surface] = {}
        for position, member in enumerate(members):
            for target in range(n_targets):
                arrays = member.part(f"kriging{target}").arrays
                if arrays:
                    surface = Surface(**arrays)
                    surface.check()
                    self._surfaces[position, target] = surface

    def predict_patches(self, patches: Patches) -> np.ndarray:
        predictions, _ = self.predict_with_parts(patches)
        return predictions

    def predict_with_parts(self, patches: Patches) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        if self._kept_channels is not None:
            patches = patches.select_channels(self._kept_channels)
        patches = _with_shared_means(patches, self._mean_windows)
        by_learner = np.stack([engine.predict_patches(patches) for engine in self._engines])
        blended = blend(by_learner, self._weights)
        parts = dict(zip(self._part_names, [*by_learner, blended], strict=True))
        return self._add_kriging(blended.copy(), patches.coordinates), parts

    def predict_tile(self, tile: Tile) -> np.ndarray:
        if self._kept_channels is not None:
            tile = replace(tile, channels=tile.channels.take(self._kept_channels, axis=-1))
        by_learner = np.stack([engine.predict_tile(tile) for engine in self._engines])
        return self._add_kriging(blend(by_learner, self._weights), tile.coordinates)

    def _add_kriging(self, predictions: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        """Add the kriged residuals to `predictions` in place, and return them."""
        places = _as_places(coordinates, self._on_sphere)
        for (position, target), surface in self._surfaces.items():
            predictions[position, :, target] += surface.at(places)
        return predictions


class StackInspector(Inspector):
    """An inspector that gives a stack only the cells and the means that its learners read."""

    @property
    def reads(self) -> tuple[int, tuple[int, ...]]:
        return self.learner.cell_window, self.learner.mean_windows


def _as_learners(members: Mapping[str, Any]) -> dict[str, Learner]:
    """Check the `members` argument, and convert each model to a configuration."""
    example = "such as {'forest': 'rf', 'ridge': Ridge()}"
    if not isinstance(members, Mapping):
        raise TypeError(f"members must be a dict of models by name, {example}, not {members!r}.")
    if not members:
        raise ValueError(f"members is empty. Give at least one model, {example}.")
    learners = {}
    for name, model in members.items():
        if not isinstance(name, str) or not name.isidentifier() or "__" in name or name.endswith("_"):
            raise ValueError(
                f"A member cannot be called {name!r}. Its name starts those of its hyperparameters, as in "
                "ridge__alpha, so it must be a Python identifier with no double underscore, and none at its end."
            )
        if RESERVED_NAME.fullmatch(name):
            raise ValueError(f"A member cannot be called {name!r}, which the stack uses itself. Choose another name.")
        try:
            learners[name] = as_learner(model)
        except TypeError as error:
            raise TypeError(
                f"The member {name!r} must be a registered name, a configuration such as xs.CNN(), or an instance of "
                f"a scikit-learn regressor; not {model!r}."
            ) from error
    return learners


def _replace_member(learners: dict[str, Learner], name: str, learner: Learner, family: type[Learner]) -> None:
    """Apply the keyword ``cnn=`` or ``forest=`` to `learners`."""
    if not isinstance(learner, family):
        raise TypeError(f"{name} must be an xs.{family.__name__}(...), not {learner!r}. For others, use members=.")
    if name not in learners:
        raise ValueError(f"{name}= replaces the member called {name!r}, and there is none. Add it to members instead.")
    learners[name] = learner


def _stack_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the hyperparameters that are the stack's own."""
    return {key: value for key, value in parameters.items() if "__" not in key and key != "members"}


def _learner_parameters(parameters: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Pick the hyperparameters of the learner called `name`, without their prefix."""
    prefix = f"{name}__"
    return {key.removeprefix(prefix): value for key, value in parameters.items() if key.startswith(prefix)}


def _with_shared_means(patches: Patches, windows: tuple[int, ...]) -> Patches:
    """Compute the means over `windows`, if there are any, once for all learners."""
    return patches.with_means(windows) if windows else patches


def _with_shared_trees(learner: Learner, n_targets: int) -> Learner:
    """Give a forest fewer trees for each target, if there are more than two targets."""
    if not isinstance(learner, RandomForest):
        return learner
    n_trees = max(MIN_TREES_PER_TARGET, 2 * learner.n_estimators // n_targets)
    return replace(learner, n_estimators=min(n_trees, learner.n_estimators))


def _total_sizes(parts: Sequence[Member], n_knots: int) -> dict[str, float]:
    """Add up the parts' "complexity" and "map_cost". Each is left out if some part does not state it."""
    sizes = {}
    for key in ["complexity", "map_cost"]:
        if all(key in part.info for part in parts):
            sizes[key] = sum(part.info[key] for part in parts)
    if "map_cost" in sizes:
        sizes["map_cost"] = round(sizes["map_cost"] + map_cost(activations=n_knots / 2), 3)
    return sizes


def _stored_weights(members: Sequence[Member], names: Sequence[str]) -> np.ndarray:
    """Return the weights of the learners called `names`, with shape (n_learners, n_members, n_targets)."""
    by_member = []
    for member in members:
        if "weights" in member.info:
            by_member.append([member.info["weights"][name] for name in names])
        else:
            # Formats 1 and 2 hold only the default pair, and only its network's weight.
            cnn_weight = np.array(member.info["cnn_weight"])
            by_member.append([cnn_weight, 1 - cnn_weight])
    return np.swapaxes(by_member, 0, 1)


def _as_places(coordinates: np.ndarray, on_sphere: bool) -> np.ndarray:
    """Convert x and y to points of shape (n_samples, 3), between which straight lines are distances."""
    if on_sphere:
        return Space.on_sphere(*coordinates.T)
    return np.pad(coordinates, [(0, 0), (0, 1)])


def _krige(residuals: np.ndarray, places: np.ndarray) -> Surface:
    """Fit a surface to the residuals that are not NaN."""
    is_measured = np.isfinite(residuals)
    return Surface.from_residuals(places[is_measured], residuals[is_measured])
