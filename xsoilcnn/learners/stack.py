"""The stack: a weighted mean of several models, with its residuals kriged.

Users call those models the stack's members. Here they are `learners`, and a `Member` is what one seed of the whole
stack learned: a part for each learner and inner fold, each target's held-out residuals, and the weights in its `info`.
`stack_engine` predicts with it.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from xsoilcnn._core.checks import as_integer, join_names, require_choice, require_known
from xsoilcnn._core.formats import digest
from xsoilcnn._core.groups import number_groups, split_groups_evenly
from xsoilcnn.learners.blending import blend, blend_weights
from xsoilcnn.learners.cnn import CNN
from xsoilcnn.learners.forest import ContextForest, RandomForest
from xsoilcnn.learners.inputs import Patches
from xsoilcnn.learners.inspector import Inspector
from xsoilcnn.learners.kernel_ridge import KernelRidge
from xsoilcnn.learners.kriging import Covariance, KrigedResiduals, Survey, as_places
from xsoilcnn.learners.protocol import WHOLE_MODEL, Engine, Learner, Member, RmseChange
from xsoilcnn.learners.registry import as_learner, family_class
from xsoilcnn.learners.stack_engine import StackEngine, kriging_part, learner_part, stored_weights, with_shared_means

DEFAULT_FOREST = ContextForest(n_estimators=150)
# A stack of these names and families, in this order, does not list them among its parameters. Stored runs and models
# of formats 1 and 2 hold no other, and their digests must not change.
UNLISTED_FAMILIES = {"cnn": CNN.family, "forest": ContextForest.family}
BLEND = "blend"
PLAIN_FOREST = "plain_forest"
# Rows of the comparison, and prefixes of stored arrays.
RESERVED_NAME = re.compile(rf"{WHOLE_MODEL}|{BLEND}|{PLAIN_FOREST}|kriging\d*")

# An inner fold with fewer training rows would tell nothing.
MIN_INNER_ROWS = 8
# A rare target must not cost the others their weights and kriging, so it needs only enough to be fitted at all.
MIN_INNER_ROWS_OF_RARE_TARGET = 2
# Many targets share the trees of two, or a model of every depth and property would take a gigabyte.
MIN_TREES_PER_TARGET = 30
# Core seconds for a million cells.
KRIGING_MAP_COST = 3.0


@dataclass(frozen=True, init=False)
class Stack(Learner):
    """A weighted mean of several models, plus kriging of its residuals.

    By default the models are a CNN, a context forest and a kernel ridge, which is ``model="auto"``. Each seed splits
    its training places into inner folds, and trains every model without each fold in turn. The mean of those is the
    model's prediction, so a seed of a stack holds several networks.

    The held-out predictions give the weights, which are non-negative and sum to 1 for each target. The weaker the
    evidence, the nearer to even they stay. The held-out residuals are kriged from the nearest profiles, with a
    covariance that is fitted to them by likelihood. Rows that score the stack choose none of this.

    In a search, a member's hyperparameters are named like ``cnn__dropout`` and ``forest__n_estimators``.

    Parameters
    ----------
    cnn : CNN, optional
        Replaces the member called "cnn", which is ``CNN.with_context()`` by default.
    forest : ContextForest, optional
        Replaces the member called "forest", which is ``ContextForest(n_estimators=150)`` by default.
    kriging : bool, default True
        Whether residuals may be kriged. Without it, a prediction depends on the predictors alone.
    inner_folds : int, default 3
        The number of inner folds.
    max_channels : int, default 64
        Of more encoded predictors than this, the members get those that a first context forest finds most useful.
    members : mapping of str to Learner, str or scikit-learn regressor, optional
        One or more models by name, in place of the default three. Each is a configuration, a registered name, or a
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
            members = {"cnn": CNN.with_context(), "forest": DEFAULT_FOREST, "kernel_ridge": KernelRidge()}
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
    def _lists_members(self) -> bool:
        return list(self._families.items()) != list(UNLISTED_FAMILIES.items())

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

    @property
    def default_seeds(self) -> tuple[int, int]:
        # Each seed holds a model for every inner fold.
        return 1, 3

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
        flat: dict[str, Any] = {"members": self._families} if self._lists_members else {}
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
            for name, family in parameters.get("members", UNLISTED_FAMILIES).items()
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
        if not self._lists_members:
            return super().digest
        # The parameters of a scikit-learn estimator need not be JSON, and do not tell all of it.
        learner_digests = [(name, learner.digest) for name, learner in self.members.items()]
        return digest(self.family, self.kriging, self.inner_folds, self.max_channels, learner_digests)[:16]

    # Training.

    def fit(self, patches: Patches, targets: np.ndarray, groups: np.ndarray, seed: int) -> Member:
        patches = with_shared_means(patches, self.mean_windows)
        arrays = {}
        if patches.n_channels > self.max_channels:
            arrays["kept"] = self._most_useful_channels(patches, targets)
            patches = patches.select_channels(arrays["kept"])
        places = as_places(patches.coordinates, patches.on_sphere)

        folds = self._inner_folds(places, targets, seed)
        parts = {}
        held_out = np.full((len(self.members), *targets.shape), np.nan)
        for fold, (train, validation) in enumerate(folds):
            # No two folds of any seeds share a seed, so that their networks start apart.
            fold_seed = seed * self.inner_folds + fold
            for position, (name, learner) in enumerate(self.members.items()):
                learner = _with_shared_trees(learner, targets.shape[1], len(folds))
                part = learner.fit(patches.subset(train), targets[train], groups[train], fold_seed)
                parts[learner_part(name, fold)] = part
                if len(validation):
                    engine = learner.engine([part], patches.n_channels, targets.shape[1])
                    held_out[position, validation] = engine.predict_patches(patches.subset(validation))[0]
        sizes = _total_sizes(list(parts.values()))

        weights_by_target = []
        for target, observed in enumerate(targets.T):
            rows = np.flatnonzero(np.isfinite(observed) & np.isfinite(held_out[:, :, target]).all(axis=0))
            weights, kriged = self._combine(held_out[:, rows, target], observed[rows], places[rows], groups[rows])
            weights_by_target.append(weights)
            if kriged is not None:
                parts[kriging_part(target)] = Member(seed, kriged._asdict())

        is_kriged = [kriging_part(target) in parts for target in range(targets.shape[1])]
        if "map_cost" in sizes:
            sizes["map_cost"] = round(sizes["map_cost"] + KRIGING_MAP_COST * sum(is_kriged), 3)
        info: dict[str, Any] = {
            "weights": dict(zip(self.members, np.transpose(weights_by_target).tolist(), strict=True)),
            "kriging_weight": list(map(float, is_kriged)),
            **sizes,
            "on_sphere": patches.on_sphere,
        }
        if "cnn" in self.members:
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

    def _inner_folds(self, places: np.ndarray, targets: np.ndarray, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the training and held-out rows of each inner fold; or all rows and none, if they are too few.

        The folds are random places and not the design's groups. Kriging must add only what the models have not
        already learned from a place's neighbours, so their residuals must come from models that saw those.
        """
        place_of_row = number_groups(*places.T)
        fold_of_row = split_groups_evenly(place_of_row, self.inner_folds, np.random.default_rng(seed))
        folds = []
        for fold in np.unique(fold_of_row):
            train = np.flatnonzero(fold_of_row != fold)
            n_measured = np.isfinite(targets[train]).sum(axis=0)
            if n_measured.max() < MIN_INNER_ROWS or n_measured.min() < MIN_INNER_ROWS_OF_RARE_TARGET:
                return [(np.arange(len(targets)), train[:0])]
            folds.append((train, np.flatnonzero(fold_of_row == fold)))
        return folds

    def _combine(
        self, predictions: np.ndarray, observed: np.ndarray, places: np.ndarray, groups: np.ndarray
    ) -> tuple[np.ndarray, KrigedResiduals | None]:
        """Learn one target's weights and kriging from held-out `predictions` of shape (n_learners, n_samples)."""
        weights = blend_weights(predictions, observed, groups)
        if not self.kriging or not len(observed):
            return weights, None
        survey = Survey(places)
        fit = survey.fit_covariance(observed - blend(predictions, weights))
        if fit is None:
            return weights, None
        # A learner is judged by the error that kriging leaves, so it gains nothing by learning what kriging would add.
        residuals = (observed - predictions).T
        residuals -= residuals.mean(axis=0)
        kriged, variance = survey.predict_from_earlier(residuals, fit.covariance)
        errors = (residuals - kriged).T / np.sqrt(variance)
        weights = blend_weights(errors, np.zeros(len(observed)), survey.place_of_row)
        weights = self._favour_kernel_ridge(weights, fit.covariance)
        blend_residuals = observed - blend(predictions, weights)
        fit = survey.fit_covariance(blend_residuals)
        return weights, None if fit is None else KrigedResiduals.from_fit(survey, blend_residuals, fit)

    def _favour_kernel_ridge(self, weights: np.ndarray, covariance: Covariance) -> np.ndarray:
        """Move `weights` towards any kernel ridge, by the square of the residuals' share that is spatial.

        Random inner folds flatter a learner that recognises a place by its predictors, which is of no use far from
        the profiles. The kernel ridge alone is fitted so that it does not.
        """
        is_ridge = np.array([isinstance(learner, KernelRidge) for learner in self.members.values()])
        if not is_ridge.any():
            return weights
        spatial_sill = covariance.short_sill + covariance.long_sill
        spatial_share = spatial_sill / (spatial_sill + covariance.nugget)
        return weights + spatial_share**2 * (is_ridge / is_ridge.sum() - weights)

    # Prediction, reports and explanations.

    def engine(self, members: Sequence[Member], n_channels: int, n_targets: int) -> Engine:
        return StackEngine(self.members, self.mean_windows, self.part_names, members, n_channels, n_targets)

    def inspector(self) -> type:
        return StackInspector

    def rivals(self) -> dict[str, Learner]:
        return {PLAIN_FOREST: RandomForest(200, features=("centre",))}

    @property
    def part_names(self) -> tuple[str, ...]:
        if not self._lists_members:
            return "cnn", "context_forest", "forest_and_cnn"
        names = list(self.members)
        # The default forest is told from the plain one that it is compared with.
        if list(self._families.values()) == [CNN.family, ContextForest.family, KernelRidge.family]:
            names[1] = ContextForest.family
        return *names, BLEND

    def kriging_covariance(self, members: Sequence[Member], target: int) -> Covariance | None:
        stored = [member.part(kriging_part(target)).arrays.get("covariance") for member in members]
        covariances = [covariance for covariance in stored if covariance is not None]
        # Most seeds must krige. Their covariances are averaged geometrically.
        if 2 * len(covariances) <= len(members):
            return None
        return Covariance(*np.exp(np.log(covariances).mean(axis=0)))

    def part_before_kriging(self, members: Sequence[Member], target: int) -> str | None:
        # Formats 1 and 2 hold a coarse surface in place of the residuals.
        is_kriged = any("residuals" in member.part(kriging_part(target)).arrays for member in members)
        return self.part_names[-1] if is_kriged else None

    def describe(self, members: Sequence[Member], targets: Sequence[str], rmse_change: RmseChange) -> dict[str, str]:
        *names, blend_name = self.part_names
        weights = stored_weights(members, list(self.members)).mean(axis=1)
        is_kriged = np.any([member.info["kriging_weight"] for member in members], axis=0)
        facts = {}
        for position, target in enumerate(targets):
            shares = [f"{name} {weight:.2f}" for name, weight in zip(names, weights[:, position], strict=True)]
            change = rmse_change(target, WHOLE_MODEL, PLAIN_FOREST)
            sentence = f"{', '.join(shares)}. RMSE {change} against a plain forest"
            if is_kriged[position]:
                sentence += f", and {rmse_change(target, WHOLE_MODEL, blend_name)} from kriging"
            facts[f"Stack for {target}"] = sentence
        return facts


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


def _with_shared_trees(learner: Learner, n_targets: int, n_folds: int) -> Learner:
    """Divide a forest's trees among the inner folds, and among the targets if there are more than two."""
    if not isinstance(learner, RandomForest):
        return learner
    per_target = min(learner.n_estimators, max(MIN_TREES_PER_TARGET, 2 * learner.n_estimators // n_targets))
    return replace(learner, n_estimators=math.ceil(per_target / n_folds))


def _total_sizes(parts: Sequence[Member]) -> dict[str, float]:
    """Add up the parts' "complexity" and "map_cost". Each is left out if some part does not state it."""
    sizes = {}
    for key in ["complexity", "map_cost"]:
        if all(key in part.info for part in parts):
            sizes[key] = sum(part.info[key] for part in parts)
    return sizes
