"""The area of applicability as an estimator, for any model or none."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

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
from xsoilcnn.samples.recipe import Recipe
from xsoilcnn.samples.table import read_predictors

Weights: TypeAlias = Mapping[str, float] | pd.Series | Sequence[float] | Literal["equal"] | None


class Applicability(Summarised):
    """The area of applicability (AOA): where a cross-validated score can be expected to hold.

    A place's dissimilarity index (DI) is its distance to the nearest training row, in standardised predictors. The
    place is inside the AOA if its DI is no larger than was usual for the rows that cross-validation held out.

    Parameters
    ----------
    weights : mapping, pandas.Series, sequence of float or "equal", optional
        One per predictor, such as its importance, by name or in the columns' order. They multiply the
        standardised values, and a negative one counts as 0. A weight of 0 ignores the predictor, and its unseen
        classes too. By default all are 1.
    categorical : str or iterable of str, default ()
        The columns that hold classes. A class that training never met is outside.

    Attributes
    ----------
    core_ : Dissimilarity
        The encoded training rows and their folds, from which the other fitted attributes come.
    recipe_ : Recipe or None
        For the estimator of a model, that model's recipe, which lists any derived layers.

    Examples
    --------
    >>> import pandas as pd
    >>> import xsoilcnn as xs
    >>> applicability = xs.Applicability().fit(pd.DataFrame({"rain": [500, 600, 700, 800]}))
    >>> round(applicability.threshold_, 2)
    0.6
    >>> applicability.predict(pd.DataFrame({"rain": [650, 1000]})).round(2)
        di  aoa
    0  0.3  1.0
    1  1.2  0.0
    """

    recipe_: Recipe | None = None

    def __init__(self, weights: Weights = None, categorical: str | Iterable[str] = ()) -> None:
        self.weights = weights
        self.categorical = categorical

    def fit(self, table: pd.DataFrame, folds: Any = None) -> "Applicability":
        """Learn the training rows, and the threshold of the DI.

        Parameters
        ----------
        table : pandas.DataFrame
            The training rows, with a column per predictor and no missing value.
        folds : FoldPlan, iterable of (train, validation), array-like or str, optional
            The cross-validation: a plan, pairs of positions, a label per row, or the name of a column of labels.
            Without it, each row is compared with all rows that differ from it.

        Returns
        -------
        Applicability
            This estimator, fitted.
        """
        table = pd.DataFrame(table).rename(columns=str)
        require_unique(table.columns, "column", "Rename one of each pair.")
        if isinstance(folds, str):
            fold_column = folds
            require_known([fold_column], list(table.columns), "column of folds")
            folds = table[fold_column]
            table = table.drop(columns=fold_column)
        predictors, centres = _read_training_table(table, as_names(self.categorical))
        weights = _resolve_weights(self.weights, predictors)

        encoding = Encoding.fit(predictors, centres)
        if encoding.constant_predictors:
            warn_user(
                f"Ignored as constant: {join_names(predictor.name for predictor in encoding.constant_predictors)}."
            )
        if not encoding.channels:
            raise ValueError("Every column is constant, so no distance can be measured.")
        # Fitted again without the constant columns, so that `predict` does not ask for them.
        varying = encoding.informative_indices
        centres = centres[:, varying]
        encoding = Encoding.fit([predictors[position] for position in varying], centres)

        reference = encoding.encode_table(centres)
        self.core_ = _fit_with_weights(encoding.unclipped(), reference, weights[varying], _resolve_folds(folds, table))
        if self.threshold_ == 0:
            warn_user(
                "The threshold is 0, because most rows have an identical row in another fold. Keep the rows of one "
                "cell or profile in one fold, as xsoilcnn's designs do."
            )
        return self

    @classmethod
    def of(cls, core: Dissimilarity, weights: Weights) -> "Applicability":
        """Make an estimator that is already fitted to a model's rows and folds, as ``model.applicability()`` does.

        Parameters
        ----------
        core : Dissimilarity
            The model's training rows and folds.
        weights : mapping, pandas.Series, sequence of float, "equal" or None
            New weights for the predictors, or None to keep those of `core`.

        Returns
        -------
        Applicability
            The fitted estimator.
        """
        predictors = core.encoding.predictors
        if weights is not None:
            core = _fit_with_weights(core.encoding, core.reference, _resolve_weights(weights, predictors), core.folds)
        categorical = [predictor.name for predictor in predictors if predictor.type == "categorical"]
        estimator = cls(weights, categorical)
        estimator.core_ = core
        return estimator

    @property
    def weights_(self) -> pd.Series:
        """The weight of each predictor, by name."""
        names = [predictor.name for predictor in self.core_.encoding.predictors]
        return pd.Series(self.core_.weights, names, name="weight", copy=True)

    @property
    def threshold_(self) -> float:
        """The largest DI that is inside the area of applicability."""
        return self.core_.threshold

    @property
    def mean_distance_(self) -> float:
        """The mean distance between training rows, which is the unit of the DI."""
        return self.core_.mean_distance

    @property
    def train_di_(self) -> np.ndarray:
        """Each training row's DI against its fold's training rows, or NaN if it never validates."""
        return self.core_.train_di

    @property
    def train_lpd_(self) -> np.ndarray:
        """Each training row's local point density among its fold's training rows, or NaN if it never validates."""
        return self.core_.train_lpd

    def predict(self, table: pd.DataFrame, *, lpd: bool = False, bands: Iterable[str] = ("di", "aoa")) -> pd.DataFrame:
        """Compute the DI of new rows, and whether they are inside the area of applicability.

        Parameters
        ----------
        table : pandas.DataFrame
            The rows to assess. Predictors are matched by name.
        lpd : bool, default False
            Whether to add the local point density: the number of training rows nearer than the threshold.
        bands : iterable of str, default ("di", "aoa")
            Any of "di", "aoa", "lpd", "di_normalized", "di_predictor" and "unseen_classes", as in ``cube.dsm.aoa``.

        Returns
        -------
        pandas.DataFrame
            A column per band, with the index of `table`. Rows with a missing predictor get NaN.
        """
        names = measure_names(bands, lpd)
        predictors = self.core_.encoding.predictors
        table = pd.DataFrame(table).rename(columns=str)
        require_predictors(predictors, table.columns, "The table lacks")
        _, centres = read_predictors(table, predictors)
        is_complete = find_complete(centres, predictors)

        assessment = Assessment(self.core_, centres[is_complete], with_density="lpd" in names)
        values = np.full((len(table), len(names)), np.nan)
        values[is_complete] = np.column_stack([getattr(assessment, name) for name in names])
        result = pd.DataFrame(values, table.index, names)
        if "di_predictor" in names:
            name_by_position = {position: predictor.name for position, predictor in enumerate(predictors)}
            result["di_predictor"] = result.di_predictor.map(name_by_position)
        return result

    def error_profile(
        self, observed: ArrayLike, predicted: ArrayLike, variable: Any = "di", **options: Any
    ) -> ErrorProfile:
        """Relate the training rows' cross-validated errors to their DI or their local point density.

        Parameters
        ----------
        observed, predicted : array-like of shape (n_samples,)
            The training rows' measured values and cross-validated predictions, in the order given to `fit`.
        variable : {"di", "lpd"}, default "di"
            What to relate the errors to.
        **options
            The other parameters of `ErrorProfile`: ``metric``, ``window``, ``curve`` and ``through_squares``.

        Returns
        -------
        ErrorProfile
            A profile, fitted to the rows that are inside the area of applicability.
        """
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
        return Summary("xsoilcnn.Applicability", facts, self.weights_.to_frame())


def profile_values(dissimilarity: Dissimilarity, variable: str) -> np.ndarray:
    """Return the training rows' DI or LPD for an error profile, with NaN outside the area of applicability."""
    require_known([variable], ["di", "lpd"], "variable")
    if variable == "di":
        return np.where(dissimilarity.train_di <= dissimilarity.threshold, dissimilarity.train_di, np.nan)
    return np.where(dissimilarity.train_lpd > 0, dissimilarity.train_lpd, np.nan)


def _fit_with_weights(
    encoding: Encoding, reference: np.ndarray, weights: np.ndarray, folds: Sequence[Fold]
) -> Dissimilarity:
    """Fit the DI with a user's weights, of which 0 ignores a predictor altogether."""
    return replace(Dissimilarity.fit(encoding, reference, weights, folds), has_given_weights=True)


def _read_training_table(table: pd.DataFrame, categorical: Sequence[str]) -> tuple[Sequence[Predictor], np.ndarray]:
    """Return a predictor for each column, and their values of shape (n_rows, n_predictors)."""
    require_known(categorical, list(table.columns), "categorical column")
    declared = [Predictor(name, "categorical" if name in categorical else "continuous") for name in table.columns]
    predictors, centres = read_predictors(table, declared)
    requirement = f"The table needs at least two rows, all complete. It has {len(table)}"
    if len(table) < 2:
        raise ValueError(f"{requirement}.")
    n_incomplete = np.sum(~find_complete(centres, predictors))
    if n_incomplete:
        raise ValueError(f"{requirement}, and {n_incomplete} have a missing value. Drop those.")
    return with_limits(settle_types(predictors, centres, dummy=()), centres), centres


def _resolve_weights(weights: Weights, predictors: Sequence[Predictor]) -> np.ndarray:
    """Convert a ``weights=`` argument into one number per predictor, none below 0."""
    names = [predictor.name for predictor in predictors]
    if isinstance(weights, str) and weights != "equal":
        raise ValueError(f"weights must be 'equal', or a number for each predictor, not {weights!r}.")
    if weights is None or isinstance(weights, str):
        return np.ones(len(names))
    if isinstance(weights, Mapping | pd.Series):
        weight_by_name = {str(name): weight for name, weight in weights.items()}
        missing = [name for name in names if name not in weight_by_name]
        if missing:
            raise ValueError(f"weights lacks {join_names(missing)}. Give each predictor one; 0 ignores it.")
        weights = [weight_by_name[name] for name in names]
    values = np.asarray(weights, np.float64)
    if values.shape != (len(names),) or not np.isfinite(values).all():
        raise ValueError(f"weights must be {len(names)} finite numbers, one per predictor.")
    return values.clip(0)


def _resolve_folds(folds: Any, table: pd.DataFrame) -> list[Fold]:
    """Convert a ``folds=`` argument into (train, validation) positions."""
    if folds is None:
        return []
    if hasattr(folds, "split"):
        folds = folds.split(table)
    elif not isinstance(folds, Iterable):
        raise TypeError(f"folds must be a plan, (train, validation) pairs, labels or a column's name, not {folds!r}.")
    items = list(folds)
    if all(np.isscalar(item) for item in items):
        return _folds_from_labels(items, len(table))
    return _folds_from_pairs(items, len(table))


def _folds_from_labels(labels: Sequence[Any], n_rows: int) -> list[Fold]:
    fold_of_row = pd.factorize(np.asarray(labels))[0]
    if len(fold_of_row) != n_rows or fold_of_row.max() < 1 or fold_of_row.min() < 0:
        raise ValueError(f"folds must label each of the {n_rows} rows, with at least two different labels.")
    return [
        (np.flatnonzero(fold_of_row != fold), np.flatnonzero(fold_of_row == fold)) for fold in np.unique(fold_of_row)
    ]


def _folds_from_pairs(pairs: Sequence[tuple[ArrayLike, ArrayLike]], n_rows: int) -> list[Fold]:
    # Indexing turns boolean masks and negative positions into plain positions.
    positions = np.arange(n_rows)
    folds = [(positions[np.asarray(train)], positions[np.asarray(validation)]) for train, validation in pairs]
    times_validated = np.bincount(np.concatenate([validation for _, validation in folds]))
    trains_own_fold = any(np.isin(train, validation).any() for train, validation in folds)
    if times_validated.max() > 1 or trains_own_fold:
        raise ValueError("A row validates twice, or trains its own fold. Give folds that hold each row out once.")
    return folds
