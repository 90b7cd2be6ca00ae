"""What a model family must do. Folds, tuning, ensembles, intervals and maps know nothing else of it.

A `Learner` holds hyperparameters and fits one seed. A `Member` is what that seed learned. An `Engine` predicts with
the members of one or more seeds.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from xsoilcnn._core.checks import require_known
from xsoilcnn.learners.inputs import Patches, Tile
from xsoilcnn.learners.kriging import Covariance

# Times on one core with AVX-512, which docs/performance.md compares with timed maps.
MULTIPLY_ADD_NS = 0.0085
ACTIVATION_NS = 0.6
TREE_STEP_NS = 1.5

DEFAULT_WINDOWS = (1, 9)
# The name of a model in the table that compares it with its parts and rivals.
WHOLE_MODEL = "stack"

# Takes a target and the names of two models. Returns the first one's change in RMSE against the second, as text.
RmseChange = Callable[[str, str, str], str]


def map_cost(multiply_adds: float = 0, activations: float = 0, tree_steps: float = 0) -> float:
    """Estimate the core seconds that a million cells take to map, from the operations for one cell.

    >>> map_cost(multiply_adds=100_000, activations=250)
    1.0
    """
    nanoseconds = MULTIPLY_ADD_NS * multiply_adds + ACTIVATION_NS * activations + TREE_STEP_NS * tree_steps
    return round(nanoseconds / 1000, 3)


@dataclass(frozen=True, eq=False)
class Member:
    """What one seed learned, in a form that can be saved without pickling.

    `Learner.fit` returns a member, and `Learner.engine` gets it back, perhaps from a file or on another machine. So
    everything that prediction needs must be in it.

    Parameters
    ----------
    seed : int
        The seed that `Learner.fit` was given.
    arrays : dict of str to ndarray
        The learned numbers, such as weights or tree nodes. They are saved as safetensors.
    info : dict, optional
        JSON values. Each single number or text also becomes a column of ``run.scores``. Two keys have a meaning:
        "complexity" ranks the configurations of a family from simple to elaborate, for the one-standard-error rule,
        and "map_cost" is the core seconds that a million cells take to map.
    estimators : tuple, optional
        Fitted scikit-learn objects, for a family that cannot reduce them to arrays. They are saved with skops.

    Examples
    --------
    >>> import numpy as np
    >>> import xsoilcnn as xs
    >>> line = xs.Member(seed=0, arrays={"slopes": np.ones(3)}, info={"complexity": 3})
    >>> combined = xs.Member.from_parts(0, {"line": line})
    >>> list(combined.arrays), combined.part("line").info
    (['line.slopes'], {'complexity': 3})
    """

    seed: int
    arrays: dict[str, np.ndarray]
    info: dict[str, Any] = field(default_factory=dict)
    estimators: tuple[Any, ...] = ()

    @classmethod
    def from_parts(cls, seed: int, parts: Mapping[str, "Member"]) -> "Member":
        """Pack several members into one, for a family that combines others.

        Parameters
        ----------
        seed : int
            The seed of the combined member.
        parts : mapping of str to Member
            The members, by names without a dot.

        Returns
        -------
        Member
            A member whose `part` method gives each of them back.
        """
        arrays = {}
        records = {}
        estimators: list[Any] = []
        for name, part in parts.items():
            arrays.update({f"{name}.{key}": values for key, values in part.arrays.items()})
            positions = range(len(estimators), len(estimators) + len(part.estimators))
            records[name] = {"info": part.info, "estimators": list(positions)}
            estimators.extend(part.estimators)
        return cls(seed, arrays, {"parts": records}, tuple(estimators))

    def part(self, name: str) -> "Member":
        """Return the part of this member that is called `name`.

        Parameters
        ----------
        name : str
            The name of the part.

        Returns
        -------
        Member
            The arrays whose names start with `name` and a dot, without that prefix. If `from_parts` packed the part,
            it also has its `info` and `estimators`.
        """
        prefix = f"{name}."
        arrays = {key.removeprefix(prefix): values for key, values in self.arrays.items() if key.startswith(prefix)}
        record = self.info.get("parts", {}).get(name)
        if record is None:
            return Member(self.seed, arrays)
        estimators = tuple(self.estimators[position] for position in record["estimators"])
        return Member(self.seed, arrays, record["info"], estimators)


class Engine(ABC):
    """The members of one or more seeds, made ready to predict.

    `Learner.engine` builds it, and `Learner` has an example. A subclass predicts the same thing in two ways: at
    points, from their patches, and over a tile of the map. The two must agree, and a map is checked for that before it
    is computed. Several threads may call one engine at once.

    Predictions are on the modelled scale, that is, after the target's transform.
    """

    @abstractmethod
    def predict_patches(self, patches: Patches) -> np.ndarray:
        """Predict the centre cell of each patch.

        Parameters
        ----------
        patches : Patches
            The rows to predict.

        Returns
        -------
        ndarray of shape (n_members, n_samples, n_targets)
            Each member's predictions.
        """

    @abstractmethod
    def predict_tile(self, tile: Tile) -> np.ndarray:
        """Predict the valid cells of a tile, each as `predict_patches` would.

        Parameters
        ----------
        tile : Tile
            The encoded cells. Its halo may be wider than the family's windows need, as it is in a stack.

        Returns
        -------
        ndarray of shape (n_members, n_valid_cells, n_targets)
            Each member's predictions, with the cells in row-major order.
        """

    def predict_with_parts(self, patches: Patches) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Predict patches, and keep the predictions of the models that this one combines.

        Parameters
        ----------
        patches : Patches
            The rows to predict.

        Returns
        -------
        predictions : ndarray of shape (n_members, n_samples, n_targets)
            What `predict_patches` gives.
        parts : dict of str to ndarray
            Each part's predictions, in the same shape, which ``model.comparison()`` scores. Empty by default.
        """
        return self.predict_patches(patches), {}


@dataclass(frozen=True)
class Learner(ABC):
    """One configuration of a model family, and the base class for a family of your own.

    A subclass is a frozen dataclass whose fields are the hyperparameters, as JSON values. It sets `family`, and
    defines `used_windows`, `fit` and `engine`. Everything else has a default. It can then be cross-validated, tuned,
    mapped with every band, explained, saved, and made a member of a `Stack`. To load a saved model, call
    `register_model` first.

    If the family learns from a table of centre values and window means, `TabularLearner` is less work.

    Attributes
    ----------
    family : str
        A class attribute: the name of the family in tables and in saved models.

    Examples
    --------
    Ridge regression on every cell of a window of 3:

    >>> from dataclasses import dataclass
    >>> import numpy as np
    >>> import xsoilcnn as xs
    >>> def flat_patches(patches):
    ...     return np.concatenate([batch.reshape(len(batch), -1) for batch in patches.batches(3)])
    >>> class LineEngine(xs.Engine):
    ...     def __init__(self, members):
    ...         self.slopes = np.stack([member.arrays["slopes"] for member in members])
    ...         self.intercepts = np.stack([member.arrays["intercepts"] for member in members])
    ...
    ...     def predict_patches(self, patches):
    ...         return self.predict(flat_patches(patches))
    ...
    ...     def predict_tile(self, tile):
    ...         windows = tile.windows(3)[tile.valid]
    ...         return self.predict(windows.reshape(len(windows), -1))
    ...
    ...     def predict(self, features):
    ...         return features @ self.slopes + self.intercepts[:, None]
    >>> @dataclass(frozen=True)
    ... class Line(xs.Learner):
    ...     family = "line"
    ...     used_windows = (3,)
    ...     is_random = False
    ...
    ...     penalty: float = 1.0
    ...
    ...     def fit(self, patches, targets, groups, seed):
    ...         features = flat_patches(patches)
    ...         intercepts = np.nanmean(targets, axis=0)
    ...         anomalies = np.nan_to_num(targets - intercepts)
    ...         normal = features.T @ features + self.penalty * np.eye(features.shape[1])
    ...         slopes = np.linalg.solve(normal, features.T @ anomalies)
    ...         return xs.Member(seed, {"slopes": slopes, "intercepts": intercepts})
    ...
    ...     def engine(self, members, n_channels, n_targets):
    ...         return LineEngine(members)
    >>> xs.register_model("line", Line(), {"penalty": [0.1, 1.0, 10.0]}, overwrite=True)
    >>> cube, profiles = xs.example_landscape(48, 200)
    >>> model = cube.dsm.fit(profiles, "soc_stock", model=Line(penalty=10.0))
    >>> cube.dsm.predict(model).ensemble_median.shape
    (48, 48)
    """

    family: ClassVar[str]

    # What every family defines.

    @property
    @abstractmethod
    def used_windows(self) -> tuple[int, ...]:
        """The sides of the windows that it reads, smallest first.

        A window of 1 is the centre cell. If the family leaves its windows to the samples, this is empty until
        `adapted` has filled them in.
        """

    @abstractmethod
    def fit(self, patches: Patches, targets: np.ndarray, groups: np.ndarray, seed: int) -> Member:
        """Train one seed. The result must depend on the arguments alone.

        Parameters
        ----------
        patches : Patches
            The encoded predictors around each training row.
        targets : ndarray of shape (n_samples, n_targets)
            The values to learn, on the modelled scale. NaN marks a target that a row did not measure.
        groups : ndarray of shape (n_samples,)
            Each row's group. Any split of the rows that the family makes must keep the groups whole.
        seed : int
            The source of all randomness.

        Returns
        -------
        Member
            Everything that prediction needs.
        """

    @abstractmethod
    def engine(self, members: Sequence[Member], n_channels: int, n_targets: int) -> Engine:
        """Make trained members ready to predict.

        Parameters
        ----------
        members : sequence of Member
            What `fit` returned for each seed, all on the same rows.
        n_channels : int
            The number of encoded predictors. A categorical predictor has a channel for each class.
        n_targets : int
            The number of targets.

        Returns
        -------
        Engine
            An engine that predicts with every member.
        """

    # What it reads.

    @property
    def is_random(self) -> bool:
        """Whether seeds give different members. If not, only one is trained, except in a stack."""
        return True

    @property
    def default_seeds(self) -> tuple[int, int]:
        """How many seeds ``fit`` trains in each fold and for the final model, unless the user says."""
        return 3, 10

    @property
    def reads_coordinates(self) -> bool:
        """Whether predictions depend on the place. If so, a map's cells are located in the model's CRS."""
        return False

    @property
    def mean_windows(self) -> tuple[int, ...]:
        """The windows that it passes to `Patches.means`, if it always passes the same ones.

        With `cell_window`, this is only a hint that saves work: a stack computes these means once for its members.
        """
        return ()

    @property
    def cell_window(self) -> int:
        """The side of the widest window that it reads other than through `mean_windows`."""
        return self.used_windows[-1]

    def wanted_windows(self, widest: int) -> tuple[int, ...]:
        """Return the windows that ``cube.dsm.fit`` prepares for it, if the user names none.

        Parameters
        ----------
        widest : int
            The limit, set by memory, for any window that the configuration leaves open.

        Returns
        -------
        tuple of int
            By default `used_windows`, or 1 and 9 if those are open.
        """
        return self.used_windows or DEFAULT_WINDOWS

    def adapted(self, windows: tuple[int, ...]) -> Self:
        """Fill in whatever this configuration leaves to the samples. It is called before training.

        Parameters
        ----------
        windows : tuple of int
            The windows that the samples hold, smallest first.

        Returns
        -------
        Learner
            A configuration whose `used_windows` is not empty. By default, this one.
        """
        return self

    # Its hyperparameters.

    def parameters(self) -> dict[str, Any]:
        """Return the hyperparameters, as tables and reports show them.

        Returns
        -------
        dict
            By default, the fields of the dataclass.
        """
        return asdict(self)

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        """Build a configuration from its hyperparameters.

        Parameters
        ----------
        parameters : mapping
            What `parameters` returned, perhaps after a trip through JSON, which turns tuples into lists.

        Returns
        -------
        Learner
            The configuration.
        """
        return cls(**parameters)

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with other values for some hyperparameters.

        Parameters
        ----------
        changes : mapping
            The new values, by the names that `parameters` gives. An unknown name is refused.

        Returns
        -------
        Learner
            The changed copy.
        """
        require_known(changes, self.parameters(), "hyperparameter")
        return replace(self, **changes)

    def search_space(self, windows: tuple[int, ...], n_train: int) -> dict[str, list[Any]]:
        """Return the options that a random search draws from.

        Parameters
        ----------
        windows : tuple of int
            The windows that the samples hold.
        n_train : int
            The number of training rows in the smallest fold.

        Returns
        -------
        dict of str to list
            The options of each hyperparameter. Empty by default.
        """
        return {}

    @property
    def digest(self) -> str:
        """A short hash that is equal for equal configurations, in any process. It names the files of a run."""
        text = json.dumps([self.family, self.parameters()], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    # How it is stored. The defaults serve every family whose hyperparameters are JSON values.

    def stored_parameters(self) -> dict[str, Any]:
        """Return the part of this configuration that is stored as JSON.

        Returns
        -------
        dict
            By default, all of `parameters`.
        """
        return self.parameters()

    def stored_estimators(self) -> Any:
        """Return the part of this configuration that JSON cannot hold, such as a scikit-learn estimator.

        Returns
        -------
        object or None
            Unfitted estimators, alone or in a dict, which a saved model stores with skops. By default, None.
        """
        return None

    @property
    def has_estimators(self) -> bool:
        """Whether JSON alone cannot rebuild this configuration, so that a run's record does not list it."""
        return self.stored_estimators() is not None

    @classmethod
    def from_stored(cls, parameters: Mapping[str, Any], estimators: Any = None) -> Self:
        """Rebuild a stored configuration.

        Parameters
        ----------
        parameters : mapping
            What `stored_parameters` returned, after a trip through JSON.
        estimators : object, optional
            What `stored_estimators` returned.

        Returns
        -------
        Learner
            The configuration.
        """
        return cls.from_parameters(parameters)

    # What it adds to reports and explanations.

    def rivals(self) -> dict[str, "Learner"]:
        """Return simpler models that its report scores on the same folds.

        Returns
        -------
        dict of str to Learner
            The models by name. Empty by default.
        """
        return {}

    @property
    def part_names(self) -> tuple[str, ...]:
        """The order in which a report lists the parts of `Engine.predict_with_parts`. If empty, it is alphabetical."""
        return ()

    def part_before_kriging(self, members: Sequence[Member], target: int) -> str | None:
        """Name the part to which it adds kriged residuals, so that the intervals of totals can allow for them.

        Parameters
        ----------
        members : sequence of Member
            The final model's members.
        target : int
            The position of the target.

        Returns
        -------
        str or None
            A part of `Engine.predict_with_parts`. By default None, for a target that is not kriged from all profiles.
        """
        return None

    def describe(self, members: Sequence[Member], targets: Sequence[str], rmse_change: RmseChange) -> dict[str, str]:
        """Return facts about trained members, for the model's summary and report.

        Parameters
        ----------
        members : sequence of Member
            The final model's members.
        targets : sequence of str
            The names of the targets.
        rmse_change : callable
            ``rmse_change(target, model, against)`` gives a text such as "-4.0% (-6.1 to -1.8)". It compares two of the
            model's parts and `rivals`, by name. The model itself is called "stack".

        Returns
        -------
        dict of str to str
            A sentence for each label. Empty by default.
        """
        return {}

    def kriging_covariance(self, members: Sequence[Member], target: int) -> Covariance | None:
        """Return the covariance with which it kriges, so that intervals can narrow towards a profile.

        Parameters
        ----------
        members : sequence of Member
            The final model's members.
        target : int
            The position of the target.

        Returns
        -------
        Covariance or None
            A nugget, and a short and a long structure. By default None, for a target that is not kriged.
        """
        return None

    def inspector(self) -> type | None:
        """Return the subclass of `Inspector` that gives this family's gradients or short cuts to importance.

        Returns
        -------
        type or None
            By default None, and importance then goes through the engine.
        """
        return None

    def _set_fields(self, **values: Any) -> None:
        """Set fields of the frozen dataclass, so that ``__post_init__`` can store checked values in one spelling."""
        for name, value in values.items():
            object.__setattr__(self, name, value)
