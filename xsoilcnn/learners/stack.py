"""The stack: a weighted mean of several models, with its residuals kriged."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from xsoilcnn._core.checks import as_integer, require_choice, require_known
from xsoilcnn._core.groups import deal_groups
from xsoilcnn.geo.geodesy import Space
from xsoilcnn.learners.cnn import CNN, CONTEXT_CNN
from xsoilcnn.learners.forest import ContextForest, RandomForest
from xsoilcnn.learners.inputs import Patches, Tile
from xsoilcnn.learners.inspector import Inspector
from xsoilcnn.learners.kriging import Surface
from xsoilcnn.learners.protocol import Engine, Learner, Member, map_cost

# A stack's weights, from out-of-fold predictions.
#
# Few, clustered rows give noisy weights. So each is a least-squares slope, drawn towards a prior by its
# standard error over whole groups.


# Mean, sd, and largest value. Kriging may exceed 1, because residuals of training rows are too small.
NETWORK_PRIOR = 0.5, 0.2, 1.0
KRIGING_PRIOR = 0.0, 2.0, 2.0


def network_weight(observed: np.ndarray, network: np.ndarray, forest: np.ndarray, groups: np.ndarray) -> float:
    """The network's share of the blend. The forest has the rest."""
    return _drawn_towards(*NETWORK_PRIOR, *_slope(network - forest, observed - forest, groups))


def kriging_weight(residuals: np.ndarray, kriged: np.ndarray, groups: np.ndarray) -> float:
    """0 unless the kriged surface leans the way of the held-out `residuals`, by more than a standard error."""
    slope, error = _slope(kriged, residuals, groups)
    return _drawn_towards(*KRIGING_PRIOR, slope, error) if slope > error else 0.0


def _slope(x: np.ndarray, y: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """Through the origin, with its standard error."""
    labels, members = np.unique(groups, return_inverse=True)
    squares = np.square(x).sum()
    if len(labels) < 2 or not squares > 0:
        return 0.0, np.inf
    slope = (x * y).sum() / squares
    by_group = np.bincount(members, x * (y - slope * x))
    return slope, np.sqrt(np.square(by_group).sum() * len(labels) / (len(labels) - 1)) / squares


def _drawn_towards(mean: float, sd: float, largest: float, slope: float, error: float) -> float:
    return float(np.clip(mean + (slope - mean) * sd**2 / (sd**2 + error**2), 0, largest))


class StackEngine(Engine):
    def __init__(self, config: "Stack", members: Sequence[Member], n_channels: int, n_targets: int) -> None:
        self._windows, self._on_sphere = config.forest.used_windows, members[0].info["on_sphere"]
        self._kept = members[0].arrays.get("kept")
        n_channels = n_channels if self._kept is None else len(self._kept)
        self._network = config.cnn.engine([member.part("cnn") for member in members], n_channels, n_targets)
        self._forest = config.forest.engine([member.part("forest") for member in members], n_channels, n_targets)
        self._shares = np.array([member.info["cnn_weight"] for member in members], np.float32)[:, None]
        self._surfaces = {
            (position, target): Surface(**arrays)
            for position, member in enumerate(members)
            for target in range(n_targets)
            if (arrays := member.part(f"kriging{target}").arrays)
        }
        for surface in self._surfaces.values():
            surface.check()

    def predict_patches(self, patches: Patches) -> np.ndarray:
        return self.predict_with_parts(patches)[0]

    def predict_with_parts(self, patches: Patches) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        patches = (patches if self._kept is None else patches.keeping(self._kept)).with_means(self._windows)
        network, forest = self._network.predict_patches(patches), self._forest.predict_patches(patches)
        blend = forest + self._shares * (network - forest)
        parts = {"cnn": network, "context_forest": forest, "forest_and_cnn": blend}
        return self._kriged(blend.copy(), patches.coordinates), parts

    def predict_tile(self, tile: Tile) -> np.ndarray:
        tile = tile if self._kept is None else replace(tile, channels=tile.channels.take(self._kept, axis=-1))
        network, forest = self._network.predict_tile(tile), self._forest.predict_tile(tile)
        return self._kriged(forest + self._shares * (network - forest), tile.coordinates)

    def _kriged(self, blend: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        places = places_of(coordinates, self._on_sphere)
        for (position, target), surface in self._surfaces.items():
            blend[position, :, target] += surface.at(places)
        return blend


def places_of(coordinates: np.ndarray, on_sphere: bool) -> np.ndarray:
    """(row, 3), between which straight lines are distances."""
    return Space.on_sphere(*coordinates.T) if on_sphere else np.pad(coordinates, [(0, 0), (0, 1)])


class StackInspector(Inspector):
    learner: "Stack"

    @property
    def reads(self) -> tuple[int, tuple[int, ...]]:
        """Patches remember one set of means, the forest's. A network with another needs the cells behind it."""
        network, windows = self.learner.cnn, self.learner.forest.used_windows
        return network.cell_window if network.context_windows == windows else network.used_windows[-1], windows


# Two weights need no more rows than this, and an inner fold with fewer training rows would tell nothing.
MAX_INNER_ROWS, MIN_INNER_ROWS = 6000, 8
# Many targets share the trees of two, or a model of every depth and property would take a gigabyte.
MIN_TREES = 10
PARTS = {"cnn": CNN, "forest": ContextForest}


@dataclass(frozen=True)
class Stack(Learner):
    """A blend of a CNN and a context forest, plus smooth kriging of its residuals: ``model="auto"``.

    Each seed cross-validates within its own training rows, in the design's groups, to weigh the two and to
    decide how much kriging to add. Rows that score the stack therefore never choose its weights.

    Parameters
    ----------
    cnn, forest
        The members. In a search, their hyperparameters are named as ``cnn__dropout`` and ``forest__n_estimators``.
    kriging
        Whether residuals may be kriged. Without it, a prediction depends on the predictors alone.
    inner_folds
        The folds that choose the weights.
    max_channels
        Of more encoded predictors than this, the members get those that a first forest finds most useful.

    Examples
    --------
    >>> Stack().changed({"forest__n_estimators": 20}).forest.n_estimators
    20
    """

    family: ClassVar[str] = "auto"

    cnn: CNN = CONTEXT_CNN
    forest: ContextForest = ContextForest(n_estimators=50)  # noqa: RUF009
    kriging: bool = True
    inner_folds: int = 3
    max_channels: int = 64

    def __post_init__(self) -> None:
        for name, kind in PARTS.items():
            if not isinstance(getattr(self, name), kind):
                raise TypeError(f"{name} must be an xs.{kind.__name__}(...), not {getattr(self, name)!r}.")
        require_choice("kriging", self.kriging, [True, False])
        self._set_fields(
            kriging=bool(self.kriging),
            inner_folds=as_integer("inner_folds", self.inner_folds, 2),
            max_channels=as_integer("max_channels", self.max_channels),
        )

    @property
    def used_windows(self) -> tuple[int, ...]:
        own = self.cnn.used_windows, self.forest.used_windows
        return tuple(sorted({*own[0], *own[1]})) if all(own) else ()

    @property
    def reads_coordinates(self) -> bool:
        return self.kriging

    def wanted_windows(self, widest: int) -> tuple[int, ...]:
        return *self.cnn.wanted_windows(widest), *self.forest.wanted_windows(widest)

    def adapted(self, windows: tuple[int, ...]) -> Self:
        return replace(self, cnn=self.cnn.adapted(windows), forest=self.forest.adapted(windows))

    def rivals(self) -> dict[str, Learner]:
        return {"plain_forest": RandomForest(200, features=("centre",))}

    def parameters(self) -> dict[str, Any]:
        nested = {f"{part}__{name}": v for part in PARTS for name, v in getattr(self, part).parameters().items()}
        return {name: value for name, value in vars(self).items() if name not in PARTS} | nested

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        def of(part: str) -> dict[str, Any]:
            return {name.split("__")[1]: v for name, v in parameters.items() if name.startswith(f"{part}__")}

        own = {name: value for name, value in parameters.items() if "__" not in name}
        return cls(CNN(**of("cnn")), ContextForest(**of("forest")), **own)

    def changed(self, changes: Mapping[str, Any]) -> Self:
        require_known(changes, self.parameters(), "hyperparameter")
        return self.from_parameters(self.parameters() | dict(changes))

    def fit(self, patches: Patches, targets: np.ndarray, groups: np.ndarray, seed: int) -> Member:
        patches = self._screened(patches.with_means(self.forest.used_windows), targets)
        places = places_of(patches.coordinates, patches.on_sphere)
        folds = self._inner_folds(targets, groups, seed)
        trials = [self._trial(patches, targets, groups, seed, *fold) for fold in folds]
        members, fitted = self._members(patches, targets, groups, seed, patches)
        arrays = {f"{part}.{name}": values for part in PARTS for name, values in members[part].arrays.items()}
        arrays |= {} if patches.kept is None else {"kept": patches.kept}
        weights, knots = [], 0
        for target, observed in enumerate(targets.T):
            share, amount = self._weights(trials, target, observed, groups, places)
            weights.append((share, amount))
            if amount:
                surface = _krige(np.arange(len(observed)), observed - _blend(fitted, target, share), places)
                surface = surface._replace(weights=surface.weights * np.float32(amount))
                arrays |= {f"kriging{target}.{name}": values for name, values in surface._asdict().items()}
                knots += len(surface.weights)
        info = dict(zip(["cnn_weight", "kriging_weight"], np.transpose(weights).tolist(), strict=True))
        sizes = {name: sum(one.info[name] for one in members.values()) for name in ["complexity", "map_cost"]}
        sizes["map_cost"] = round(sizes["map_cost"] + map_cost(activations=knots / 2), 3)
        return Member(seed, arrays, info | sizes | {"on_sphere": patches.on_sphere})

    def engine(self, members: Sequence[Member], n_channels: int, n_targets: int) -> Engine:
        return StackEngine(self, members, n_channels, n_targets)

    def inspector(self) -> type:
        return StackInspector

    def _screened(self, patches: Patches, targets: np.ndarray) -> Patches:
        """Every seed keeps the same channels, so that they can share their work on a map."""
        if patches.n_channels <= self.max_channels:
            return patches
        usefulness = self.forest.usefulness(patches, targets, seed=0)
        return patches.keeping(np.sort(np.argsort(-usefulness, kind="stable")[: self.max_channels]))

    def _inner_folds(self, targets: np.ndarray, groups: np.ndarray, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
        rng = np.random.default_rng(seed)
        rows = np.sort(rng.permutation(len(targets))[:MAX_INNER_ROWS])
        fold = deal_groups(groups[rows], self.inner_folds, rng)
        folds = [(rows[fold != own], rows[fold == own]) for own in np.unique(fold)]
        return [(a, b) for a, b in folds if np.isfinite(targets[a]).sum(axis=0).min() >= MIN_INNER_ROWS]

    def _trial(
        self, patches: Patches, targets: np.ndarray, groups: np.ndarray, seed: int, train: np.ndarray, held: np.ndarray
    ) -> "_Trial":
        predicted, both = np.full((len(PARTS), *targets.shape), np.nan), np.r_[train, held]
        own = patches.subset(train), targets[train], groups[train]
        predicted[:, both] = self._members(*own, seed, patches.subset(both))[1]
        return _Trial(train, held, predicted)

    def _members(
        self, patches: Patches, targets: np.ndarray, groups: np.ndarray, seed: int, scored: Patches
    ) -> tuple[dict[str, Member], np.ndarray]:
        """Both members, and their (member, row, target) predictions of `scored`."""
        members, predicted = {}, []
        trees = min(self.forest.n_estimators, max(MIN_TREES, 2 * self.forest.n_estimators // targets.shape[1]))
        learners: list[Learner] = [self.cnn, replace(self.forest, n_estimators=trees)]
        for part, learner in zip(PARTS, learners, strict=True):
            members[part] = learner.fit(patches, targets, groups, seed)
            engine = learner.engine([members[part]], patches.n_channels, targets.shape[1])
            predicted.append(engine.predict_patches(scored)[0])
        return members, np.array(predicted, np.float64)

    def _weights(
        self, trials: list["_Trial"], target: int, observed: np.ndarray, groups: np.ndarray, places: np.ndarray
    ) -> tuple[float, float]:
        """The network's share of the blend, and the amount of kriging."""
        network, forest, kriged = np.full((3, len(observed)), np.nan)
        for _, held, predicted in trials:
            network[held], forest[held] = predicted[:, held, target]
        known = np.isfinite(observed + network)
        share = network_weight(observed[known], network[known], forest[known], groups[known])
        if not self.kriging:
            return share, 0.0
        for train, held, predicted in trials:
            kriged[held] = _krige(train, observed - _blend(predicted, target, share), places).at(places[held])
        residuals = observed - forest - share * (network - forest)
        return share, kriging_weight(residuals[known], kriged[known], groups[known])


class _Trial(NamedTuple):
    """An inner fold, with both members' (member, row, target) predictions of its rows."""

    train: np.ndarray
    held: np.ndarray
    predicted: np.ndarray


def _blend(predicted: np.ndarray, target: int, share: float) -> np.ndarray:
    return share * predicted[0, :, target] + (1 - share) * predicted[1, :, target]


def _krige(rows: np.ndarray, residuals: np.ndarray, places: np.ndarray) -> Surface:
    measured = rows[np.isfinite(residuals[rows])]
    return Surface.through(places[measured], residuals[measured])
