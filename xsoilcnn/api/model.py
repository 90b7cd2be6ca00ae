"""The trained model that users hold. Its methods forward to the packages that do the work."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd
import xarray as xr

from xsoilcnn._core.compute import Device, Hardware
from xsoilcnn._core.storage import Location, StorageOptions
from xsoilcnn.applicability.error_profile import ErrorProfile, Variable
from xsoilcnn.applicability.estimator import Applicability, Weights
from xsoilcnn.bands.catalogue import calibration_table, model_bands
from xsoilcnn.ensemble import verification
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.ensemble.queries import model_applicability, model_smearing, resolve_target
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
from xsoilcnn.uncertainty.conformal import Weighting
from xsoilcnn.uncertainty.smearing import Smearing, SmearingMethod
from xsoilcnn.uncertainty.variogram import Variogram

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Model:
    """A trained and calibrated ensemble, from ``cube.dsm.fit``, ``run.finalize`` or `load_model`.

    Map it with ``cube.dsm.predict(model)``. Its `scores` come from rows that it was not trained on.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape(size=24, n_profiles=100)
    >>> model = cube.dsm.fit(profiles, "soc_stock", model=xs.RandomForest(10))
    >>> model.targets, model.categorical
    (['soc_stock'], ['geology'])
    """

    def __init__(self, fitted: FittedModel, samples: xr.Dataset | None = None) -> None:
        self._fitted = fitted
        self._samples = samples

    @property
    def config(self) -> Learner:
        """The configuration that was trained."""
        return self._fitted.final.learner

    @property
    def windows(self) -> tuple[int, ...]:
        """The sides of the windows that the model reads around a cell, in cells."""
        return self.config.used_windows

    @property
    def predictors(self) -> list[str]:
        """The names of the layers that a cube needs to be mapped."""
        return [predictor.name for predictor in self._fitted.recipe.predictors]

    @property
    def categorical(self) -> list[str]:
        """The names of the predictors that hold classes."""
        return self._fitted.recipe.categorical

    @property
    def targets(self) -> list[str]:
        """The names of the targets that the model predicts."""
        return list(self._fitted.recipe.targets)

    @property
    def seeds(self) -> list[int]:
        """The random seed of each member of the ensemble."""
        return [member.seed for member in self._fitted.final.members]

    @property
    def sources(self) -> list[str]:
        """The names of the runs that can calibrate the bands, with the model's own run first."""
        return list(self._fitted.sources)

    @property
    def predictions(self) -> pd.DataFrame:
        """The observed and predicted values of held-out rows, whose role is "cv", "calibration" or "test"."""
        return self._fitted.predictions

    @property
    def scores(self) -> pd.DataFrame:
        """The nine metrics of `predictions`, pooled over the folds, by target, role and scale."""
        return self.metrics()

    @property
    def hyperparameters(self) -> pd.DataFrame:
        """Each hyperparameter's value, whether the search chose it, and the values that were tried."""
        return report.hyperparameters(self._fitted)

    @property
    def dropped(self) -> pd.DataFrame:
        """The points that were lost in preparation, and why."""
        return self._fitted.dropped.copy()

    def metrics(self, by: Breakdown = None, *, training: bool = False) -> pd.DataFrame:
        """Score the held-out predictions: pooled, by fold, or by quantile group of the target.

        Parameters
        ----------
        by : {"fold", "quantile"}, optional
            The groups to score apart. By default the rows are pooled, as in `scores`.
        training : bool, default False
            Whether to add the role "train": the fit to the rows that the model learned from, which says nothing
            about a map's accuracy.

        Returns
        -------
        pandas.DataFrame
            The number of rows and the metrics, indexed by target, role, scale and any group.
        """
        return report.metrics_table(self._fitted, by, training)

    def calibration(self, bands: str | Iterable[str] | None = None, *, weighting: Weighting = "point") -> pd.DataFrame:
        """Return the numbers that calibrate bands, which a map also has in its attributes.

        Parameters
        ----------
        bands : str or iterable of str, optional
            The bands to describe. By default those of ``cube.dsm.predict``.
        weighting : {"point", "group"}, default "point"
            Whether each point or each group of the folds has the same weight when the intervals are calibrated.

        Returns
        -------
        pandas.DataFrame
            A row for each band and target that has any such numbers.
        """
        return calibration_table(self._fitted, bands, weighting)

    def comparison(self, against: str | None = None) -> pd.DataFrame:
        """Compare a stack's out-of-fold RMSE with those of its members and of a plain forest.

        Parameters
        ----------
        against : str, optional
            The model that the others are compared with. By default the plain forest.

        Returns
        -------
        pandas.DataFrame
            A row for each target and model, with the RMSE on the modelled scale, its ``ratio`` to that of
            `against`, and their ``difference`` with a 95% interval from resampling spatial blocks.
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
        """Compute a map's bands at prepared samples.

        Parameters
        ----------
        samples : xarray.Dataset
            Samples from ``cube.dsm.prepare`` or `from_table`, with the model's predictors and its largest window.
        bands : str or iterable of str, optional
            The bands to compute, such as ``q05``, ``prediction_sd`` or ``above_5p5``. The names and the default are
            those of ``cube.dsm.predict``.
        weighting : {"point", "group"}, default "point"
            Whether each point or each group of the folds has the same weight when the intervals are calibrated.
        device : str or torch.device, optional
            "cuda" runs networks and large DI searches on a GPU. By default all runs on the CPU.

        Returns
        -------
        xarray.Dataset
            The bands on the dimension ``sample``, in the target's native units.

        Examples
        --------
        >>> import xsoilcnn as xs
        >>> cube, profiles = xs.example_landscape(size=24, n_profiles=105)
        >>> model = cube.dsm.fit(profiles[:100], "soc_stock", model=xs.RandomForest(10))
        >>> new_samples = cube.dsm.prepare(profiles[100:], "soc_stock", windows=model.windows)
        >>> predicted = model.predict(new_samples, bands=["ensemble_median", "pi90_lower", "pi90_upper"])
        >>> dict(predicted.ensemble_median.sizes)
        {'sample': 5}
        """
        band_set = model_bands(self._fitted, bands, weighting, Hardware.from_arguments(device))
        return predict_samples(samples, self._fitted, band_set)

    def check_intervals(self, levels: Sequence[float] = (0.9, 0.95)) -> verification.IntervalCheck:
        """Measure how well the model's intervals, quantiles and predictive distribution hold.

        They are measured on the test rows. Without any, each fold is measured with a calibration from the others.

        Parameters
        ----------
        levels : sequence of float, default (0.9, 0.95)
            The promised coverages to check.

        Returns
        -------
        IntervalCheck
            The coverage, width and score of every kind of interval, overall and by stratum, with the map's default
            first. It also has the distribution's CRPS, the coverage of its quantiles, and a PIT plot.
        """
        return verification.check_intervals(self._fitted, levels, verification.all_interval_kinds(self._fitted))

    def smearing(
        self, method: SmearingMethod = "global", *, target: str | None = None, source: str | None = None
    ) -> Smearing:
        """Estimate the factor that turns the median of a log-transformed target into a mean.

        It gives bands such as ``smeared_mean_global``. The default ``smeared_mean`` follows each cell's own spread.

        Parameters
        ----------
        method : {"global", "level", "total"}, default "global"
            How the factor is estimated. See `Smearing`.
        target : str, optional
            The target whose factor is wanted. By default the first.
        source : str, optional
            The run whose residuals to use, from `sources`, or "split" for the calibration set. By default the first.

        Returns
        -------
        Smearing
            The fitted estimator, with the factor and its diagnostic by fifth of the prediction.
        """
        return model_smearing(self._fitted, method, resolve_target(self._fitted, target), source)

    def check_smearing(self, *, source: str | None = None) -> pd.DataFrame:
        """Measure the bias of the total that the median and each kind of mean give.

        It is measured on the test rows. Without any, each fold is measured with a calibration from the others.

        Parameters
        ----------
        source : str, optional
            The run whose residuals to use, from `sources`, or "split" for the calibration set. By default the first.

        Returns
        -------
        pandas.DataFrame
            A row for each target and surface, with the bias overall and by fifth of the prediction. The surface
            "distribution" is the map's ``smeared_mean``. In a model that has no such row, that is "global".
        """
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
        """Measure how much the model relies on each predictor.

        First it checks that the model gives back its stored predictions from the samples.

        Parameters
        ----------
        method : str or method object, default "permutation"
            "permutation", "context", "occlusion", "shap", "sage", "refit" or "ale", or an object such as
            ``xs.Permutation(within=5000)``.
        groups : mapping or "channel", optional
            Predictors to treat as one variable, by theme, such as ``{"relief": ["elevation", "slope"]}``. Other
            predictors stay single. A categorical predictor is one variable, and "channel" splits it into its classes.
        samples : xarray.Dataset, optional
            The samples that the model was trained on. Only a model from `load_model` needs them.
        rows : {"test", "folds", "training"}, optional
            The rows to measure on. "folds" takes each fold's model on its validation rows, and "training" is only
            for SHAP and ALE. By default the first of the three that the model has.
        target : str, optional
            The target to explain. By default the first.
        blocks : float, str or array-like, optional
            The blocks that the intervals resample: a square's side in the CRS's units, a column of the samples, or
            a label for each sample. By default about thirty squares.
        progress : bool, optional
            Whether to show a progress bar. By default, in terminals and notebooks.
        **options
            Options of the method, such as ``within=5000`` for `Permutation`.

        Returns
        -------
        Importance
            The result, with a ``table`` and a ``plot``. Some methods return a subclass that holds more.

        Examples
        --------
        >>> import xsoilcnn as xs
        >>> cube, profiles = xs.example_landscape(size=24, n_profiles=100)
        >>> model = cube.dsm.fit(profiles, "soc_stock", model=xs.RandomForest(10))
        >>> importance = model.importance(groups={"climate": ["temperature", "precipitation"]})
        >>> sorted(importance.table.index)
        ['clay', 'climate', 'elevation', 'geology', 'ndvi']
        """
        method = as_method(method, options)
        target = resolve_target(self._fitted, target)
        samples = self._samples if samples is None else samples
        return importance(self._fitted, method, samples, groups, rows, target, blocks, progress)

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
        """Compute SHAP values at prepared samples, as ``cube.dsm.explain`` does for cells.

        Parameters
        ----------
        at : xarray.Dataset
            The prepared samples whose predictions are explained.
        method : SHAP or "shap", default "shap"
            The method, with its options.
        groups : mapping or "channel", optional
            Predictors to treat as one variable, by theme, as in `importance`.
        samples : xarray.Dataset, optional
            The samples that the model was trained on. Only a model from `load_model` needs them.
        target : str, optional
            The target to explain. By default the first.
        **options
            Options of `SHAP`, such as ``max_draws``.

        Returns
        -------
        xarray.Dataset
            The variables of ``cube.dsm.explain``, on the dimension ``sample``.
        """
        return shap_at_samples(at, self._explanation(method, groups, samples, target, options))

    def applicability(self, weights: Weights | Importance = None, *, source: str | None = None) -> Applicability:
        """Return the model's area of applicability, which ``cube.dsm.aoa`` maps.

        Parameters
        ----------
        weights : Importance, mapping, pandas.Series, sequence of float or "equal", optional
            A weight for each predictor, the result of `importance`, or the same for all. By default those of the
            model's own DI.
        source : str, optional
            The run whose folds give the threshold, from `sources`. By default the first.

        Returns
        -------
        Applicability
            An estimator that is fitted to the model's training rows.
        """
        if isinstance(weights, Importance):
            weights = weights.weights()
        return model_applicability(self._fitted, weights, source)

    def error_profile(
        self, variable: Variable = "di", *, target: str | None = None, source: str | None = None, **options: Any
    ) -> ErrorProfile:
        """Relate the out-of-fold errors to how far each row is from the training rows.

        Parameters
        ----------
        variable : {"di", "lpd", "distance"}, default "di"
            The dissimilarity index, the local point density, or the distance in metres to the nearest training point.
        target : str, optional
            The target whose errors to use. By default the first.
        source : str, optional
            The run whose folds to use, from `sources`. By default the first.
        **options
            Options of `ErrorProfile`, such as ``metric``.

        Returns
        -------
        ErrorProfile
            The fitted profile, for ``cube.dsm.aoa(model, errors=profile)``.
        """
        profile = ErrorProfile(variable, **options)
        return model_error_profile(self._fitted, profile, resolve_target(self._fitted, target), source)

    def variogram(self, target: str | None = None) -> Variogram:
        """Return the variogram of the out-of-fold residuals, on which the intervals of ``maps.dsm.totals`` rest.

        For a model that kriges its residuals, they are those before kriging.

        Parameters
        ----------
        target : str, optional
            The target whose residuals to use. By default the first.

        Returns
        -------
        Variogram
            The fitted variogram.
        """
        position = self.targets.index(resolve_target(self._fitted, target))
        return error_field(self._fitted, position).variogram

    def save(
        self, path: str | os.PathLike[str], *, overwrite: bool = False, storage_options: StorageOptions = None
    ) -> None:
        """Write the model to a folder, whole or not at all, for `load_model` to open.

        The folder includes the training points' coordinates, targets and centre cells, which calibrate the bands.

        Parameters
        ----------
        path : str or path-like
            The path or URL of the folder.
        overwrite : bool, default False
            Whether to replace a model that is already there.
        storage_options : dict, optional
            The options of the file system of a URL, such as credentials.
        """
        save_fitted_model(self._fitted, Location(path, storage_options), overwrite)

    def report(self) -> str:
        """Write a report of the selection, scores, intervals, predictive distribution and hyperparameters.

        Returns
        -------
        str
            The report in Markdown, with a picture of `plot` and of the PIT embedded.
        """
        return report.markdown(self._fitted)

    def plot(self, ax: "Axes | None" = None, *, target: str | None = None) -> "Axes":
        """Draw the held-out `predictions` of one target, observed against predicted.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is made.
        target : str, optional
            The target to draw. By default the first.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        return report.plot_predictions(self._fitted, resolve_target(self._fitted, target), ax)

    def _explanation(
        self,
        method: SHAP | str,
        groups: Groups,
        samples: xr.Dataset | None,
        target: str | None,
        options: Mapping[str, Any],
    ) -> Explanation:
        """Check the arguments that `explain` and ``cube.dsm.explain`` share, and prepare the backgrounds."""
        shap = as_method(method, options)
        target = resolve_target(self._fitted, target)
        samples = self._samples if samples is None else samples
        return Explanation.from_arguments(self._fitted, shap, groups, samples, target)

    def __repr__(self) -> str:
        return report.summary(self._fitted).text()

    def _repr_html_(self) -> str:
        return report.html(self._fitted)


def load_model(
    path: str | os.PathLike[str], *, trusted: Collection[str] = (), storage_options: StorageOptions = None
) -> Model:
    """Open a folder that ``model.save`` wrote.

    Its checksums are verified, and no code in it is run.

    Parameters
    ----------
    path : str or path-like
        The path or URL of the folder.
    trusted : collection of str, default ()
        The types from outside scikit-learn that an estimator may be rebuilt from. Any other is refused, with an
        error that lists the names to give here.
    storage_options : dict, optional
        The options of the file system of a URL, such as credentials.

    Returns
    -------
    Model
        The model. It maps as before, but `Model.importance` and `Model.explain` need its samples again.

    Examples
    --------
    >>> import tempfile
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape(size=24, n_profiles=100)
    >>> model = cube.dsm.fit(profiles, "soc_stock", model=xs.RandomForest(10))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     model.save(folder)
    ...     loaded = xs.load_model(folder)
    >>> loaded.targets
    ['soc_stock']
    """
    return Model(load_fitted_model(Location(path, storage_options), trusted))


def fitted_model_of(model: object) -> FittedModel:
    """Return the `FittedModel` inside a user's `model`, and refuse anything that is no `Model`."""
    if not isinstance(model, Model):
        raise TypeError(
            f"This needs a Model, not {type(model).__name__}. "
            "Get one from cube.dsm.fit(...), run.finalize(), selection.finalize() or xs.load_model(path)."
        )
    return model._fitted
