"""The model that users hold."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd
import xarray as xr

from xsoilcnn._core.checks import require_known
from xsoilcnn._core.compute import Device, Hardware
from xsoilcnn._core.storage import Location, StorageOptions
from xsoilcnn.applicability.error_profile import ErrorProfile, Variable
from xsoilcnn.applicability.estimator import Applicability, Weights
from xsoilcnn.bands.catalogue import calibration_table, model_bands
from xsoilcnn.ensemble import calibration, verification
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.ensemble.storage import load_fitted_model, save_fitted_model
from xsoilcnn.evaluation.tables import Breakdown
from xsoilcnn.explain.blocks import Strata
from xsoilcnn.explain.loading import Rows
from xsoilcnn.explain.maps import Explanation, shap_at_samples
from xsoilcnn.explain.methods import as_method, importance
from xsoilcnn.explain.results import Importance
from xsoilcnn.explain.runner import Method
from xsoilcnn.explain.shap import SHAP
from xsoilcnn.explain.variables import Groups
from xsoilcnn.learners.protocol import Learner
from xsoilcnn.mapping.postprocessing import model_error_profile
from xsoilcnn.mapping.tile import predict_samples
from xsoilcnn.mapping.totals import error_field
from xsoilcnn.training import report
from xsoilcnn.training.contributions import contributions
from xsoilcnn.training.report import plot_predictions
from xsoilcnn.uncertainty.conformal import Weighting
from xsoilcnn.uncertainty.smearing import Smearing, SmearingMethod
from xsoilcnn.uncertainty.variogram import Variogram

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Model:
    """A trained, calibrated ensemble, from ``cube.dsm.fit``, ``run.finalize`` or `load_model`.

    Where a method takes `target`, it defaults to the first. `source` is one of `sources`, by default the first.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> model = xs.example_run().finalize(seeds=2)
    >>> model.windows, model.seeds, sorted(set(model.predictions.role))
    ((1, 7), [42, 43], ['cv', 'test'])
    """

    def __init__(self, ensemble: FittedModel, samples: xr.Dataset | None = None) -> None:
        self._fitted, self._samples = ensemble, samples

    @property
    def config(self) -> Learner:
        """The configuration that was trained."""
        return self._fitted.final.learner

    @property
    def windows(self) -> tuple[int, ...]:
        return self.config.used_windows

    @property
    def predictors(self) -> list[str]:
        """The layers that a cube needs to be mapped."""
        return [predictor.name for predictor in self._fitted.recipe.predictors]

    @property
    def categorical(self) -> list[str]:
        """Those of `predictors` that hold classes."""
        return self._fitted.recipe.categorical

    @property
    def targets(self) -> list[str]:
        return list(self._fitted.recipe.targets)

    @property
    def seeds(self) -> list[int]:
        return [member.seed for member in self._fitted.final.members]

    @property
    def sources(self) -> list[str]:
        """The runs that can calibrate its bands, its own first."""
        return list(self._fitted.sources)

    @property
    def predictions(self) -> pd.DataFrame:
        """Observed and predicted values of held-out rows, by role: "cv", "calibration" or "test"."""
        return self._fitted.predictions

    @property
    def scores(self) -> pd.DataFrame:
        """The nine metrics of `predictions`, pooled, by target, role and scale."""
        return self.metrics()

    @property
    def hyperparameters(self) -> pd.DataFrame:
        """Each one's value, whether the search chose it, and the values tried."""
        return report.hyperparameters(self._fitted)

    @property
    def dropped(self) -> pd.DataFrame:
        """The points that preparation lost, and why."""
        return self._fitted.dropped.copy()

    def metrics(self, by: Breakdown = None, *, training: bool = False) -> pd.DataFrame:
        """As `scores`: pooled, by "fold", or by "quantile" group of the target.

        `training` adds the role "train": the fit to the rows that the model learned from, which says nothing of a map.
        """
        return report.metrics_table(self._fitted, by, training)

    def calibration(self, bands: str | Iterable[str] | None = None, *, weighting: Weighting = "point") -> pd.DataFrame:
        """The numbers that calibrate `bands`, by band and target, as a map has them in its attributes."""
        return calibration_table(self._fitted, bands, weighting)

    def comparison(self, against: str | None = None) -> pd.DataFrame:
        """For a stack: its out-of-fold RMSE, its members', and a plain forest's, on the modelled scale.

        Each has its `ratio` to the model `against`, by default the plain forest, and its `difference` with a 95%
        interval from resampling spatial blocks.
        """
        return contributions(self._fitted, against)

    def predict(
        self,
        samples: xr.Dataset,
        *,
        bands: str | Iterable[str] | None = None,
        weighting: Weighting = "point",
        device: Device = None,
    ) -> xr.Dataset:
        """Compute the map's `bands` at `samples`, on dimension ``sample``."""
        return predict_samples(samples, self._fitted, model_bands(self._fitted, bands, weighting, Hardware.of(device)))

    def check_intervals(self, levels: Sequence[float] = (0.9, 0.95)) -> verification.IntervalCheck:
        """Measure every interval on the test rows or, without any, on each fold with the others' calibration."""
        return verification.check_intervals(self._fitted, levels, calibration.available_interval_kinds(self._fitted))

    def smearing(
        self, method: SmearingMethod = "global", *, target: str | None = None, source: str | None = None
    ) -> Smearing:
        """The smearing factor, with its diagnostic by fifth of the prediction."""
        name = self._target(target)
        return calibration.fit_smearing(
            self._fitted, method, calibration.smearing_rows(self._fitted, source, name), name
        )

    def check_smearing(self, *, source: str | None = None) -> pd.DataFrame:
        """The bias of the total, overall and by fifth, of the median and of each mean; on rows as `check_intervals`."""
        return verification.check_smearing(self._fitted, source)

    def importance(
        self,
        method: str | Method = "permutation",
        *,
        groups: Groups = None,
        samples: xr.Dataset | None = None,
        rows: Rows | None = None,
        target: str | None = None,
        blocks: Strata | None = None,
        progress: bool | None = None,
        **options: Any,
    ) -> Importance:
        """Measure what the model learned, once it has given back its stored predictions.

        Parameters
        ----------
        method, **options
            "permutation", "context", "occlusion", "shap", "sage", "refit" or "ale", with that method's options as
            keywords; or an object such as ``xs.Permutation(within=5000)``.
        groups
            Themes by name, such as ``{"relief": ["elevation", "slope"]}``. Other predictors stay single, and
            a categorical one is one variable. "channel" splits it into its classes.
        samples
            Those that the model was trained on. Only a model from `load_model` needs them.
        rows
            "test"; "folds", for each fold's model on its validation rows; or, for SHAP and ALE, "training".
            By default the first of these that the model has.
        blocks
            What the intervals resample: a block's side in the CRS's units, a column, or a label per sample.
            By default about thirty squares.

        Examples
        --------
        >>> import xsoilcnn as xs
        >>> model = xs.example_run().finalize(seeds=1)
        >>> sorted(model.importance(groups={"climate": ["temperature", "precipitation"]}).table.index)
        ['clay', 'climate', 'elevation', 'geology', 'ndvi']
        """
        chosen, samples = as_method(method, options), self._samples if samples is None else samples
        return importance(self._fitted, chosen, samples, groups, rows, self._target(target), blocks, progress)

    def explain(
        self,
        at: xr.Dataset,
        method: SHAP | str = "shap",
        *,
        groups: Groups = None,
        samples: xr.Dataset | None = None,
        target: str | None = None,
        **options: Any,
    ) -> xr.Dataset:
        """Compute the layers of ``cube.dsm.explain`` `at` any prepared samples, on dimension ``sample``.

        The other arguments are that call's. `samples` are still those that the model was trained on.
        """
        return shap_at_samples(at, self._explanation(method, groups, samples, target, options))

    def applicability(self, weights: Weights | Importance = None, *, source: str | None = None) -> Applicability:
        """The model's area of applicability, for ``cube.dsm.aoa``; optionally weighted, as by an `importance`."""
        weights = weights.weights() if isinstance(weights, Importance) else weights
        return Applicability.of(calibration.cv_named(self._fitted, source).dissimilarity, weights)

    def error_profile(
        self, variable: Variable = "di", *, target: str | None = None, source: str | None = None, **options: Any
    ) -> ErrorProfile:
        """Relate out-of-fold errors to "di", "lpd" or "distance". `options` are those of `ErrorProfile`."""
        return model_error_profile(self._fitted, ErrorProfile(variable, **options), self._target(target), source)

    def variogram(self, target: str | None = None) -> Variogram:
        """The variogram of the out-of-fold residuals, behind the intervals of ``maps.dsm.totals``."""
        return error_field(self._fitted, self.targets.index(self._target(target))).variogram

    def save(
        self, path: str | os.PathLike[str], *, overwrite: bool = False, storage_options: StorageOptions = None
    ) -> None:
        """Write the model to the folder or URL `path`, whole or not at all.

        It includes the training points' coordinates, targets and centre cells, which calibrate the bands.
        """
        save_fitted_model(self._fitted, Location(path, storage_options), overwrite)

    def report(self) -> str:
        """A Markdown report of the selection, scores, intervals and hyperparameters, with `plot` embedded."""
        return report.markdown(self._fitted)

    def plot(self, ax: "Axes | None" = None, *, target: str | None = None) -> "Axes":
        """Draw `predictions`, observed against predicted, for one target."""
        return plot_predictions(self._fitted, self._target(target), ax)

    def _explanation(
        self,
        method: SHAP | str,
        groups: Groups,
        samples: xr.Dataset | None,
        target: str | None,
        options: Mapping[str, Any],
    ) -> Explanation:
        samples = self._samples if samples is None else samples
        return Explanation.of(self._fitted, as_method(method, options), groups, samples, self._target(target))

    def _target(self, name: str | None) -> str:
        require_known([name] if name else [], self.targets, "target")
        return name or self.targets[0]

    def __repr__(self) -> str:
        return report.summary(self._fitted).text()

    def _repr_html_(self) -> str:
        return report.html(self._fitted)


def load_model(
    path: str | os.PathLike[str], *, trusted: Collection[str] = (), storage_options: StorageOptions = None
) -> Model:
    """Open a folder written by ``model.save``. Its checksums are verified, and no code in it is run.

    An estimator from outside scikit-learn is rebuilt only if `trusted` names its types, as the error lists them.

    Examples
    --------
    >>> import tempfile, xsoilcnn as xs
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     xs.example_run().finalize(seeds=1).save(folder)
    ...     print(xs.load_model(folder).targets)
    ['soc_stock']
    """
    return Model(load_fitted_model(Location(path, storage_options), trusted))


def fitted_model_of(model: object) -> FittedModel:
    if not isinstance(model, Model):
        raise TypeError(
            f"This needs a Model, not {type(model).__name__}. "
            "Get one from cube.dsm.fit(...), run.finalize(), selection.finalize() or xs.load_model(path)."
        )
    return model._fitted
