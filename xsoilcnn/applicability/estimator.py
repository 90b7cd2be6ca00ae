"""The area of applicability, for any model or none."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from xsoilcnn._core.checks import as_names, join_names, require_known, require_unique
from xsoilcnn._core.display import Summarised, Summary
from xsoilcnn._core.warnings import warn_user
from xsoilcnn.applicability.assessment import Assessment, measure_names
from xsoilcnn.applicability.dissimilarity import Dissimilarity
from xsoilcnn.applicability.error_profile import ErrorProfile
from xsoilcnn.cube.encoding import Encoding, with_limits
from xsoilcnn.cube.predictors import Predictor, find_complete
from xsoilcnn.folds.plan import Fold
from xsoilcnn.samples.dataset import require_predictors
from xsoilcnn.samples.declarations import settle_types
from xsoilcnn.samples.table import read_predictors

Weights: TypeAlias = Mapping[str, float] | pd.Series | Sequence[float] | None


class Applicability(Summarised):
    """Where predictors are no stranger to the training rows than cross-validation's held-out rows were.

    Parameters
    ----------
    weights
        One per predictor, such as its importance, by name or in the columns' order. They multiply the
        standardised values, and a negative one counts as 0.
    categorical
        Columns of classes. A class that training never met is outside.

    Attributes
    ----------
    threshold_, mean_distance_
        The largest DI that is inside, and the distance that DI is measured in.
    train_di_, train_lpd_
        Each training row's DI and local point density against its fold's training rows.

    Examples
    --------
    >>> known = Applicability().fit(pd.DataFrame({"rain": [500, 600, 700, 800]}))
    >>> known.predict(pd.DataFrame({"rain": [650, 1000]})).round(2).to_dict("list")
    {'di': [0.3, 1.2], 'aoa': [1.0, 0.0]}
    """

    def __init__(self, weights: Weights = None, categorical: str | Iterable[str] = ()) -> None:
        self.weights, self.categorical = weights, categorical

    def fit(self, table: pd.DataFrame, folds: Any = None) -> "Applicability":
        """Take the training rows, with a column per predictor.

        `folds` is a fold plan, (train, validation) pairs of positions, a label per row, or the name of a column
        of labels. Without it, each row is compared with all rows that differ from it.
        """
        table = pd.DataFrame(table).rename(columns=str)
        require_unique(table.columns, "column", "Rename one of each pair.")
        if isinstance(folds, str):
            require_known([folds], list(table.columns), "column of folds")
            table, folds = table.drop(columns=folds), table[folds]
        classes = as_names(self.categorical)
        require_known(classes, list(table.columns), "categorical column")
        declared = [Predictor(name, "categorical" if name in classes else "continuous") for name in table.columns]
        predictors, centres = read_predictors(table, declared)
        if len(table) < 2 or not (complete := find_complete(centres, predictors)).all():
            gaps = "" if len(table) < 2 else f", and {np.sum(~complete)} have a missing value. Drop those"
            raise ValueError(f"The table needs at least two rows, all complete. It has {len(table)}{gaps}.")
        predictors = with_limits(settle_types(predictors, centres, dummy=()), centres)
        weights, encoding = _weights_for(self.weights, predictors), Encoding.fit(predictors, centres)
        if encoding.constant:
            warn_user(f"Ignored as constant: {join_names(p.name for p in encoding.constant)}.")
        used = encoding.informative
        if not encoding.channels:
            raise ValueError("Every column is constant, so no distance can be measured.")
        encoding = Encoding.fit([predictors[i] for i in used], centres[:, used])
        channels = encoding.encode_table(centres[:, used])
        self.core_ = Dissimilarity.fit(encoding.unclipped(), channels, weights[used], _as_folds(folds, table))
        if self.threshold_ == 0:
            warn_user(
                "The threshold is 0, because most rows have an identical row in another fold. Keep the rows of one "
                "cell or profile in one fold, as xsoilcnn's designs do."
            )
        return self

    @classmethod
    def of(cls, core: Dissimilarity, weights: Weights) -> "Applicability":
        """One that is already fitted to a model's rows and folds."""
        predictors = core.encoding.predictors
        fitted = cls(weights, [predictor.name for predictor in predictors if predictor.type == "categorical"])
        if weights is not None:
            core = Dissimilarity.fit(core.encoding, core.reference, _weights_for(weights, predictors), core.folds)
        fitted.core_ = core
        return fitted

    @property
    def threshold_(self) -> float:
        return self.core_.threshold

    @property
    def mean_distance_(self) -> float:
        return self.core_.mean_distance

    @property
    def train_di_(self) -> np.ndarray:
        return self.core_.train_di

    @property
    def train_lpd_(self) -> np.ndarray:
        return self.core_.train_lpd

    def predict(self, table: pd.DataFrame, *, lpd: bool = False, bands: Iterable[str] = ("di", "aoa")) -> pd.DataFrame:
        """Assess rows, matching predictors by name. `bands` are those of ``cube.dsm.aoa``; incomplete rows get NaN."""
        names, wanted = measure_names(bands, lpd), self.core_.encoding.predictors
        table = pd.DataFrame(table).rename(columns=str)
        require_predictors(wanted, table.columns, "The table lacks")
        centres = read_predictors(table, wanted)[1]
        complete = find_complete(centres, wanted)
        found = Assessment(self.core_, centres[complete], "lpd" in names)
        values = np.full((len(table), len(names)), np.nan)
        values[complete] = np.column_stack([getattr(found, name) for name in names])
        result = pd.DataFrame(values, table.index, names)
        if "di_predictor" in names:
            result["di_predictor"] = result.di_predictor.map(dict(enumerate(p.name for p in wanted)))
        return result

    def error_profile(
        self, observed: ArrayLike, predicted: ArrayLike, variable: Any = "di", **options: Any
    ) -> ErrorProfile:
        """Relate the training rows' cross-validated errors to their "di" or "lpd". See `ErrorProfile`."""
        profile = ErrorProfile(variable, **options)
        profile.threshold_ = self.threshold_
        return profile.fit(observed, predicted, profile_values(self.core_, variable))

    def _summary(self) -> Summary:
        if not hasattr(self, "core_"):
            return Summary("xsoilcnn.Applicability", {"Fitted": "no"}, pd.DataFrame())
        core = self.core_
        facts = {
            "Rows": f"{len(core.reference)} in {len(core.folds) or 'no'} folds",
            "Threshold": f"{core.threshold:.4g}",
        }
        weights = pd.DataFrame({"weight": core.weights}, [p.name for p in core.encoding.predictors])
        return Summary("xsoilcnn.Applicability", facts, weights)


def profile_values(dissimilarity: Dissimilarity, variable: str) -> np.ndarray:
    """The training rows' DI or LPD, and NaN for those outside the area of applicability."""
    require_known([variable], ["di", "lpd"], "variable")
    if variable == "di":
        return np.where(dissimilarity.train_di <= dissimilarity.threshold, dissimilarity.train_di, np.nan)
    return np.where(dissimilarity.train_lpd > 0, dissimilarity.train_lpd, np.nan)


def _weights_for(weights: Weights, predictors: Sequence[Predictor]) -> np.ndarray:
    names = [predictor.name for predictor in predictors]
    if isinstance(weights, Mapping | pd.Series):
        named = {str(name): weight for name, weight in weights.items()}
        if missing := [name for name in names if name not in named]:
            raise ValueError(f"weights lacks {join_names(missing)}. Give each predictor one; 0 ignores it.")
        weights = [named[name] for name in names]
    values = np.ones(len(names)) if weights is None else np.asarray(weights, np.float64)
    if values.shape != (len(names),) or not np.isfinite(values).all():
        raise ValueError(f"weights must be {len(names)} finite numbers, one per predictor.")
    return values.clip(0)


def _as_folds(folds: Any, table: pd.DataFrame) -> list[Fold]:
    if folds is None:
        return []
    if not hasattr(folds, "split") and not isinstance(folds, Iterable):
        raise TypeError(f"folds must be a plan, (train, validation) pairs, labels or a column's name, not {folds!r}.")
    given = list(folds.split(table) if hasattr(folds, "split") else folds)
    if all(map(np.isscalar, given)):
        labels = pd.factorize(np.asarray(given))[0]
        if len(labels) != len(table) or labels.max() < 1 or labels.min() < 0:
            raise ValueError(f"folds must label each of the {len(table)} rows, with at least two different labels.")
        return [(np.flatnonzero(labels != fold), np.flatnonzero(labels == fold)) for fold in np.unique(labels)]
    positions = np.arange(len(table))
    pairs = [(positions[np.asarray(train)], positions[np.asarray(held)]) for train, held in given]
    validates_twice = np.bincount(np.concatenate([held for _, held in pairs])).max() > 1
    if validates_twice or any(np.isin(*pair).any() for pair in pairs):
        raise ValueError("A row validates twice, or trains its own fold. Give folds that hold each row out once.")
    return pairs
