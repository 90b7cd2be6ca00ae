"""Calibrated bands, and computing them for a set of cells."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import cache
from typing import Any

import numpy as np
import xarray as xr
from pyproj import Transformer

from xsoilcnn._core.compute import CPU, Hardware
from xsoilcnn.applicability.assessment import Assessment
from xsoilcnn.applicability.dissimilarity import Dissimilarity
from xsoilcnn.bands.distribution import DISTRIBUTIONS, Distribution, Predict
from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.ensemble.fitted_model import SeedEnsemble
from xsoilcnn.geo.extent import Area
from xsoilcnn.targets.kinds import TargetSet

# Takes the `Distribution` of some cells, and returns a value for each cell, or one for all.
PlaneFunction = Callable[[Any], np.ndarray | float]


class Needs(Flag):
    """What a band is computed from."""

    NOTHING = 0
    # The trained members of the final ensemble.
    MEMBERS = auto()
    # The training rows that the dissimilarity index is measured against.
    REFERENCE_ROWS = auto()
    # A count of those rows near each cell, which slows the search for the nearest.
    DENSITY = auto()
    # The cells' coordinates in the model's CRS, which tell their distance from the profiles.
    PLACES = auto()


@dataclass(frozen=True, eq=False)
class Band:
    """One variable of a map, calibrated and ready to compute.

    Attributes
    ----------
    name, attrs
        The name and the attributes of the variable.
    planes
        A function for each target, or a single one if the band depends on the predictors alone.
    needs
        What those functions use.
    fill_value
        The value of cells that have no prediction.
    """

    name: str
    attrs: dict[str, Any]
    planes: tuple[PlaneFunction, ...]
    needs: Needs = Needs.MEMBERS
    fill_value: float = np.nan


def any_needs(bands: Sequence[Band], need: Needs) -> bool:
    """Return whether any of `bands` has this need."""
    return any(need in band.needs for band in bands)


@dataclass(frozen=True, eq=False)
class BandSet:
    """The requested bands, with what they need and nothing else. It is the one object that travels to each worker.

    Attributes
    ----------
    bands
        The bands, in the order of their planes.
    encoding
        The predictors that are read, and their channels.
    dissimilarity
        The training rows that cells are compared with, or None if no band needs them.
    final
        The final ensemble, without its members unless a band needs them. It is None if only the AOA is mapped.
    target_set
        The model's targets.
    axes
        The size of each dimension that the targets span.
    area
        If given, only its cells are mapped.
    hardware
        Where, and at what precision, the bands are computed.
    to_model
        The way from the cube's CRS to that of the training points, if the model needs one.
    """

    bands: tuple[Band, ...]
    encoding: Encoding
    dissimilarity: Dissimilarity | None
    final: SeedEnsemble | None = None
    target_set: TargetSet = field(default_factory=TargetSet)
    axes: dict[str, int] = field(default_factory=dict)
    area: Area | None = None
    hardware: Hardware = CPU
    to_model: Transformer | None = None

    @property
    def n_planes(self) -> int:
        """The number of values that are computed for each cell."""
        return sum(len(band.planes) for band in self.bands)

    @property
    def needs_members(self) -> bool:
        """Whether any band runs the model."""
        return any_needs(self.bands, Needs.MEMBERS)

    def compute(
        self, valid: np.ndarray, predict: Predict, centres: Callable[[], np.ndarray], locate: Callable[[], np.ndarray]
    ) -> np.ndarray:
        """Compute all planes of all bands.

        Parameters
        ----------
        valid
            A mask of any shape, which is true for the cells that get a prediction.
        predict
            The function that runs an ensemble on the valid cells.
        centres
            The function that returns their raw predictors, of shape (n_cells, n_predictors).
        locate
            The function that returns their x and y in the model's CRS, of shape (n_cells, 2).

        Returns
        -------
        float32 array of shape (n_planes, *valid.shape)
        """
        distribution = self._distribution(predict, centres, locate)
        has_cells = valid.any()
        planes = np.empty((self.n_planes, *valid.shape), np.float32)
        functions = [(band, function) for band in self.bands for function in band.planes]
        for plane, (band, function) in zip(planes, functions, strict=True):
            plane[...] = band.fill_value
            if has_cells:
                # A value beyond the range of float32 becomes infinite.
                with np.errstate(over="ignore"):
                    plane[valid] = function(distribution)
        return planes

    def variables(self, planes: Any, dims: Sequence[Hashable]) -> dict[str, xr.Variable]:
        """Split a NumPy or Dask array of shape (n_planes, ...) into the bands. `dims` names its other axes."""
        variables = {}
        start = 0
        for band in self.bands:
            stop = start + len(band.planes)
            if len(band.planes) > 1 and self.axes:
                values = planes[start:stop].reshape(*self.axes.values(), *planes.shape[1:])
                variables[band.name] = xr.Variable((*self.axes, *dims), values, band.attrs)
            else:
                variables[band.name] = xr.Variable(tuple(dims), planes[start], band.attrs)
            start = stop
        return variables

    def _distribution(
        self, predict: Predict, centres: Callable[[], np.ndarray], locate: Callable[[], np.ndarray]
    ) -> Distribution:
        centres = cache(centres)

        def encode() -> np.ndarray:
            return self.encoding.encode_table(centres())

        def assess() -> Assessment:
            assert self.dissimilarity is not None, "A band must declare Needs.REFERENCE_ROWS to use the DI."
            with_density = any_needs(self.bands, Needs.DENSITY)
            return Assessment(self.dissimilarity, centres(), with_density, self.hardware.device)

        distribution_class = DISTRIBUTIONS[self.target_set.distribution] if self.target_set.targets else Distribution
        return distribution_class(self.target_set, self.final, predict, assess, cache(encode), cache(locate))
