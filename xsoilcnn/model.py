"""The model that users hold, and the map that they make with it."""

import os
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

import pandas as pd
import xarray as xr

from xsoilcnn.learners.protocol import Learner
from xsoilcnn.mapping.at_samples import predict_samples
from xsoilcnn.mapping.lazy import map_cube
from xsoilcnn.samples.recipe import Edge
from xsoilcnn.training import report
from xsoilcnn.training.ensemble import Ensemble
from xsoilcnn.training.files import load_ensemble, save_ensemble
from xsoilcnn.training.tables import Breakdown, score_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Model:
    """A trained, calibrated ensemble, from ``cube.dsm.fit``, ``run.finalize`` or `load_model`."""

    def __init__(self, ensemble: Ensemble) -> None:
        self._ensemble = ensemble

    @property
    def config(self) -> Learner:
        """The configuration that was trained."""
        return self._ensemble.learner

    @property
    def windows(self) -> tuple[int, ...]:
        return self.config.used_windows

    @property
    def predictors(self) -> list[str]:
        """The layers that a cube needs to be mapped."""
        return [predictor.name for predictor in self._ensemble.encoding.predictors]

    @property
    def targets(self) -> list[str]:
        return list(self._ensemble.recipe.targets)

    @property
    def seeds(self) -> list[int]:
        return [member.seed for member in self._ensemble.members]

    @property
    def predictions(self) -> pd.DataFrame:
        """Observed and predicted values of held-out rows, by role: "cv", "calibration" or "test"."""
        return self._ensemble.predictions.copy()

    @property
    def scores(self) -> pd.DataFrame:
        """The nine metrics of `predictions`, pooled, by target, role and scale."""
        return self.metrics()

    @property
    def hyperparameters(self) -> pd.DataFrame:
        """Each one's value, whether the search chose it, and the values tried."""
        return report.hyperparameters(self._ensemble)

    @property
    def dropped(self) -> pd.DataFrame:
        """The points that preparation lost, and why."""
        return self._ensemble.dropped.copy()

    def metrics(self, by: Breakdown = None) -> pd.DataFrame:
        """As `scores`: pooled, by "fold", or by "quantile" group of the target."""
        return score_table(self._ensemble.predictions, self._ensemble.transform, by)

    def predict(self, samples: xr.Dataset, *, bands: str | Iterable[str] | None = None) -> xr.Dataset:
        """Compute the map's `bands` at `samples`, on dimension ``sample``."""
        return predict_samples(samples, self._ensemble, bands)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model to the folder `path`, whole or not at all.

        It includes the training points' coordinates, targets and centre cells, which calibrate the bands.
        """
        save_ensemble(self._ensemble, path, overwrite)

    def report(self) -> str:
        """A Markdown report of the selection, the scores and each hyperparameter, with `plot` embedded."""
        return report.markdown(self._ensemble)

    def plot(self, target: str | None = None, ax: "Axes | None" = None) -> "Axes":
        """Draw `predictions`, observed against predicted, for one target."""
        return report.plot_predictions(self._ensemble, target, ax)

    def __repr__(self) -> str:
        return report.summary(self._ensemble).text()

    def _repr_html_(self) -> str:
        return report.html(self._ensemble)


def load_model(path: str | os.PathLike[str], *, trusted: Collection[str] = ()) -> Model:
    """Open a folder written by ``model.save``. Its checksums are verified, and no code in it is run.

    An estimator from outside scikit-learn is rebuilt only if `trusted` names its types, as the error lists them.
    """
    return Model(load_ensemble(path, trusted))


def predict(
    cube: xr.Dataset,
    model: Model,
    *,
    bands: str | Iterable[str] | None = None,
    tile_size: int | tuple[int, int] | None = None,
    edge: Edge | None = None,
) -> xr.Dataset:
    """Map a model over the cube, lazily.

    All bands of a tile come from one task. Compute or write them together, as in ``maps.compute()`` or
    ``maps.to_zarr(...)``: each band computed alone runs the model again.

    Parameters
    ----------
    model
        Its predictors are matched to the cube's variables by name. Other variables are not read.
        A predictor may be a constant, such as ``cube.assign(depth=0.3)``. If any has a time dimension, the map
        keeps it.
    bands
        By default ``ensemble_median``, ``ensemble_sd``, ``smeared_mean`` (log transforms), ``pi90_lower``,
        ``pi90_upper``, ``di`` and ``aoa``. Also ``ensemble_mean``, ``ensemble_mad``, ``ensemble_min``,
        ``ensemble_max``, ``valid_mask``, ``unseen_classes`` and other levels, such as ``pi95_upper``.
    tile_size
        The side of a tile in cells, or (rows, columns). It changes speed and memory, never values.
    edge
        "fill" predicts wherever the cell itself is complete, "strict" only where its whole window is.
        By default, as the model's samples were prepared.

    Returns
    -------
    xarray.Dataset
        The bands on the cube's coordinates, in the target's native units, NaN where nothing is predicted.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> model = xs.example_run().finalize(seeds=2)
    >>> maps = xs.example_landscape().cube.dsm.predict(model, bands=["ensemble_median", "aoa"])
    >>> maps.ensemble_median.shape, maps.ensemble_median.units
    ((80, 80), 't ha-1')
    """
    if not isinstance(model, Model):
        raise TypeError(
            f"model must be a Model, not {type(model).__name__}. "
            "Get one from cube.dsm.fit(...), run.finalize(), selection.finalize() or xs.load_model(path)."
        )
    return map_cube(cube, model._ensemble, bands, tile_size, edge)
