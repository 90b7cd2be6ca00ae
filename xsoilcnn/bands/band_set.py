"""Computing bands for a set of cells, doing only the work that they need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import numpy as np
import xarray as xr
from pyproj import Transformer

from xsoilcnn._core.compute import CPU, Hardware
from xsoilcnn.applicability.assessment import Assessment
from xsoilcnn.applicability.dissimilarity import Dissimilarity
from xsoilcnn.ensemble.fitted_model import SeedEnsemble
from xsoilcnn.geo.extent import Area
from xsoilcnn.targets.transforms import Transforms
from xsoilcnn.uncertainty.statistics import target_statistics

# A committee's (member, row, target) predictions of the valid cells.
Predict = Callable[[SeedEnsemble], np.ndarray]


class Cells:
    """The valid cells of a tile or of samples. Whatever is asked of them is worked out once."""

    def __init__(self, bands: "BandSet", predict: Predict, centres: Callable[[], np.ndarray]) -> None:
        self._bands, self._predict, self._centres = bands, predict, centres
        self._statistics: dict[int, list[dict[str, np.ndarray]]] = {}
        self.members = cache(predict)

    def statistics(self, target: int, committee: SeedEnsemble | None = None) -> dict[str, np.ndarray]:
        """The native statistics of a committee's members; by default, the final one's."""
        committee = committee or self._bands.final
        assert committee is not None
        if id(committee) not in self._statistics:
            each = target_statistics(self._predict(committee), self._bands.transform, committee.clamps)
            self._statistics[id(committee)] = each
        return self._statistics[id(committee)][target]

    @cached_property
    def assessment(self) -> Assessment:
        with_density = any(band.name == "lpd" for band in self._bands.bands)
        return Assessment(self._bands.dissimilarity, self._centres(), with_density, self._bands.hardware.device)


@dataclass(frozen=True, eq=False)
class Band:
    """`planes` holds a function of the cells for each target; or one, for a band of the predictors alone."""

    name: str
    attrs: dict[str, Any]
    planes: tuple[Callable[[Cells], np.ndarray | float], ...]
    from_members: bool = True


@dataclass(frozen=True, eq=False)
class BandSet:
    """Requested bands with all that they need and nothing else: the one object that travels to each worker.

    `axes` are the dimensions that the targets span. With an `area`, only its cells are mapped.
    """

    bands: tuple[Band, ...]
    dissimilarity: Dissimilarity
    final: SeedEnsemble | None = None
    transform: Transforms = Transforms()  # noqa: RUF009
    axes: dict[str, int] = field(default_factory=dict)
    area: Area | None = None
    hardware: Hardware = CPU
    to_model: Transformer | None = None

    @property
    def n_planes(self) -> int:
        return sum(len(band.planes) for band in self.bands)

    @property
    def needs_members(self) -> bool:
        return any(band.from_members for band in self.bands)

    def compute(self, valid: np.ndarray, predict: Predict, centres: Callable[[], np.ndarray]) -> np.ndarray:
        """Return float32 (plane, *valid.shape). `centres` gives the valid cells' raw (row, predictor) values."""
        cells, result = Cells(self, predict, centres), np.full((self.n_planes, *valid.shape), np.nan, np.float32)
        functions = [(band.name, function) for band in self.bands for function in band.planes]
        for plane, (name, function) in zip(result, functions, strict=True):
            plane[...] = 0 if name == "valid_mask" else np.nan
            if valid.any():
                with np.errstate(over="ignore"):
                    plane[valid] = function(cells)
        return result

    def variables(self, planes: Any, dims: Sequence[Any]) -> dict[str, xr.Variable]:
        """Label the NumPy or Dask `planes`, whose other axes are `dims`."""
        variables, start = {}, 0
        for band in self.bands:
            axes, end = self.axes if len(band.planes) > 1 else {}, start + len(band.planes)
            data = planes[start:end].reshape(*axes.values(), *planes.shape[1:]) if axes else planes[start]
            variables[band.name], start = xr.Variable((*axes, *dims), data, band.attrs), end
        return variables
