"""The model that users hold, and the map that they make with it."""

import os
from collections.abc import Iterable

import pandas as pd
import xarray as xr

from xsoilcnn._checks import listing
from xsoilcnn._display import Summarised, Summary
from xsoilcnn.learners.protocol import Learner
from xsoilcnn.mapping.at_samples import predict_samples
from xsoilcnn.mapping.lazy import map_cube
from xsoilcnn.samples.recipe import Edge
from xsoilcnn.training.ensemble import Ensemble
from xsoilcnn.training.files import load_ensemble, save_ensemble
from xsoilcnn.training.tables import pooled_scores


class Model(Summarised):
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
        """Observed and predicted values of rows held out: by a fold (role "cv") or as the test set ("test")."""
        return self._ensemble.predictions.copy()

    @property
    def scores(self) -> pd.DataFrame:
        """The nine metrics of `predictions`, pooled, by target, role and scale."""
        return pooled_scores(self._ensemble.predictions, self._ensemble.transform)

    def predict(self, samples: xr.Dataset, *, bands: str | Iterable[str] | None = None) -> xr.Dataset:
        """Compute the map's `bands` at `samples`, on dimension ``sample``."""
        return predict_samples(samples, self._ensemble, bands)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model to the folder `path`, whole or not at all.

        It includes the training points' coordinates, targets and centre cells, which calibrate the bands.
        """
        save_ensemble(self._ensemble, path, overwrite)

    def _summary(self) -> Summary:
        ensemble = self._ensemble
        facts = {
            "Target": f"{listing(self.targets)}, transform {ensemble.recipe.transform}",
            "Model": f"{self.config.family} on windows {self.windows}, {len(self.seeds)} seeds",
            "Predictors": listing(self.predictors),
            "Cell": str(ensemble.recipe.resolution or "any (trained on a table)"),
            "Folds": ensemble.design,
            "AOA": f"DI up to {ensemble.dissimilarity.threshold:.3g}",
        }
        return Summary("xsoilcnn.Model", facts, self.scores)


def load_model(path: str | os.PathLike[str]) -> Model:
    """Open a folder written by ``model.save``. Its checksums are verified, and no code in it is run."""
    return Model(load_ensemble(path))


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
            "Get one from cube.dsm.fit(...), run.finalize() or xs.load_model(path)."
        )
    return map_cube(cube, model._ensemble, bands, tile_size, edge)
