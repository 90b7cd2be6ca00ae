"""Derived layers: predictors that are computed from a cube's other layers, and that a model computes again."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, is_dataclass
from typing import Any, ClassVar

import numpy as np

from xsoilcnn._core.checks import as_integer, join_names
from xsoilcnn._core.formats import FormatError
from xsoilcnn.geo.grid import Grid, GridSlice, metres_per_unit, transformer

# Every tile is read with this many more cells on each side, at most.
MAX_HALO_CELLS = 250

# The subclasses of `DerivedLayer` by their `kind`. A stored record can name only these.
_KINDS: dict[str, type["DerivedLayer"]] = {}


class DerivedLayer(ABC):
    """Base class of predictors that are computed from other layers of the cube.

    A subclass is a frozen dataclass with a `kind` of its own. A model stores only that kind and the fields, which
    must be strings, numbers or tuples of them. So the class must be defined before the model is loaded.

    Attributes
    ----------
    kind : str
        The name under which the class is stored.
    name : str
        The name of the new predictor.
    inputs : tuple of str
        The layers of the cube that it is computed from.
    halo : int
        How many cells to each side of a cell its value depends on.

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> import xsoilcnn as xs
    >>> @dataclass(frozen=True)
    ... class Product(xs.DerivedLayer):
    ...     kind = "product"
    ...     name: str
    ...     inputs: tuple[str, str]
    ...     halo = 0
    ...
    ...     def compute(self, block, grid, span):
    ...         return block[0] * block[1]
    >>> cube, profiles = xs.example_landscape()
    >>> derived = Product("green_clay", ("ndvi", "clay"))
    >>> cube.dsm.prepare(profiles, "soc_stock", windows=1, derived=derived).predictor.values[-1]
    'green_clay'
    """

    kind: ClassVar[str]
    name: str
    inputs: tuple[str, ...]
    halo: int

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "kind" not in vars(cls):
            return
        known = _KINDS.get(cls.kind, cls)
        # A notebook defines the same class again whenever its cell is run.
        if (known.__module__, known.__qualname__) != (cls.__module__, cls.__qualname__):
            raise ValueError(f"The kind {cls.kind!r} already belongs to {known.__name__}. Choose another.")
        _KINDS[cls.kind] = cls

    @abstractmethod
    def compute(self, block: np.ndarray, grid: Grid, span: GridSlice) -> np.ndarray:
        """Compute the layer on a block of cells.

        A cell's value must not depend on which block it lies in, even by rounding: a resumed store compares them.

        Parameters
        ----------
        block : ndarray of shape (n_inputs, n_rows + 2 * halo, n_columns + 2 * halo)
            The inputs as float32, north-up. Missing cells, and those beyond the grid, are NaN.
        grid : Grid
            The whole cube's grid, with its ``crs`` and ``transform``.
        span : GridSlice
            The ``top``, ``left``, ``rows`` and ``columns`` of the wanted cells on `grid`, without the halo.

        Returns
        -------
        ndarray of shape (n_rows, n_columns)
            The layer's values, NaN where missing.
        """


@dataclass(frozen=True)
class WindowMean(DerivedLayer):
    """The mean of a layer in a square window around each cell.

    It gives a model wide context without wide patches, and the work per cell is the same for any window. Missing
    cells and those beyond the grid are left out. The mean is missing where the layer itself is.

    Parameters
    ----------
    layer : str
        The layer to average.
    window : int
        The side of the window in cells: odd, from 3 to 501.
    name : str, optional
        The name of the new predictor. By default, as in "ndvi_mean31".

    Examples
    --------
    >>> WindowMean("ndvi", 31).name
    'ndvi_mean31'
    """

    kind = "window_mean"

    layer: str
    window: int
    name: str = ""

    def __post_init__(self) -> None:
        window = as_integer("The window of a mean", self.window, 3)
        if window % 2 == 0:
            raise ValueError(
                f"Window {window} is even, so it has no centre cell. Use an odd size: {window - 1} or {window + 1}."
            )
        if window // 2 > MAX_HALO_CELLS:
            raise ValueError(
                f"Window {window} is past the limit of {2 * MAX_HALO_CELLS + 1} cells. Windows count cells, not "
                "metres; for wider context, add a coarser layer to the cube."
            )
        object.__setattr__(self, "window", window)
        object.__setattr__(self, "name", self.name or f"{self.layer}_mean{window}")

    @property
    def inputs(self) -> tuple[str, ...]:  # type: ignore[override]
        """The layer that is averaged."""
        return (self.layer,)

    @property
    def halo(self) -> int:  # type: ignore[override]
        """Half the window, in cells."""
        return self.window // 2

    def compute(self, block: np.ndarray, grid: Grid, span: GridSlice) -> np.ndarray:
        is_present = ~np.isnan(block[0])
        totals = _window_sums(np.where(is_present, block[0], 0), self.window, span)
        counts = _window_sums(is_present, self.window, span)
        has_centre = is_present[self.halo : -self.halo, self.halo : -self.halo]
        return totals / np.where(has_centre, counts, np.nan)


@dataclass(frozen=True)
class Slope(DerivedLayer):
    """The slope of an elevation layer, in degrees.

    It is Horn's estimate from the eight neighbours, over true distances on the ground in any CRS. At edges and
    coasts it uses the neighbours that there are, and a direction without any counts as level. The slope is missing
    where the elevation is.

    Parameters
    ----------
    layer : str
        The elevation, in metres.
    name : str, optional
        The name of the new predictor. By default, as in "dem_slope".

    Examples
    --------
    >>> Slope("dem").name
    'dem_slope'
    """

    kind = "slope"
    halo = 1

    layer: str
    name: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.name or f"{self.layer}_slope")

    @property
    def inputs(self) -> tuple[str, ...]:  # type: ignore[override]
        """The elevation layer."""
        return (self.layer,)

    def compute(self, block: np.ndarray, grid: Grid, span: GridSlice) -> np.ndarray:
        elevation = block[0].astype(np.float64)
        rise_across = _rise_per_column(elevation)
        rise_down = _rise_per_column(elevation.T).T
        width, height, cosine = _cell_shapes(grid, span)
        across = rise_across / width
        down = rise_down / height
        # The cosine matters in equal-area projections, whose cells are sheared on the ground.
        squared_gradient = (across**2 + down**2 - 2 * cosine * across * down) / (1 - cosine**2)
        degrees = np.degrees(np.arctan(np.sqrt(squared_gradient)))
        return np.where(np.isnan(elevation[1:-1, 1:-1]), np.nan, degrees)


def as_derived_layers(derived: DerivedLayer | Iterable[DerivedLayer]) -> tuple[DerivedLayer, ...]:
    """Return the ``derived=`` argument as a tuple, refusing layers that a saved model could not compute again."""
    is_collection = isinstance(derived, Iterable) and not isinstance(derived, str | Mapping)
    layers: tuple[Any, ...] = tuple(derived) if is_collection else (derived,)  # type: ignore[arg-type]
    for layer in layers:
        if not isinstance(layer, DerivedLayer):
            raise TypeError(f"derived must list layers such as xs.WindowMean('ndvi', 31), not {layer!r}.")
        if isinstance(layer.inputs, str) or not layer.inputs:
            raise TypeError(f"The inputs of {layer!r} must be a tuple of one or more names.")
        if not all(isinstance(name, str) for name in (layer.name, *layer.inputs)):
            raise TypeError(f"A derived layer and its inputs are named by strings, and those of {layer!r} are not.")
        if as_integer("A derived layer's halo", layer.halo, 0) > MAX_HALO_CELLS:
            raise ValueError(f"The halo of {layer.name!r} is {layer.halo} cells, and the limit is {MAX_HALO_CELLS}.")
        _require_storable(layer)
    return layers


def derived_to_record(layer: DerivedLayer) -> dict[str, Any]:
    """Return a derived layer's kind and parameters, as they are stored."""
    return {"kind": layer.kind, "parameters": asdict(layer)}  # type: ignore[call-overload]


def derived_from_record(record: Mapping[str, Any], subject: str) -> DerivedLayer:
    """Rebuild a derived layer from its record. `subject` is what holds the record, for the error message."""
    kind = record["kind"]
    if kind not in _KINDS:
        raise FormatError(
            f"{subject} has a derived layer of the kind {kind!r}, and this process knows only {join_names(_KINDS)}. "
            "Import the module that defines it first, or upgrade xsoilcnn."
        )
    parameters = {name: _with_tuples(value) for name, value in record["parameters"].items()}
    return _KINDS[kind](**parameters)


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def _require_storable(layer: DerivedLayer) -> None:
    class_name = type(layer).__name__
    if "kind" not in vars(type(layer)) or not is_dataclass(layer):
        raise TypeError(f"{class_name} must be a dataclass with a kind of its own, so that a model can store it.")
    try:
        record = json.loads(json.dumps(derived_to_record(layer)))
        derived_from_record(record, class_name)
    except TypeError as error:
        raise TypeError(
            f"{class_name} cannot be stored and rebuilt ({error}). Its fields must be strings, numbers or tuples."
        ) from None


def _window_sums(values: np.ndarray, window: int, span: GridSlice) -> np.ndarray:
    """Sum `values`, which cover `span` and its halo, over the window around each cell of `span`."""
    down = _moving_sums(values, window, span.top)
    return _moving_sums(down.T, window, span.left).T


def _moving_sums(values: np.ndarray, window: int, position: int) -> np.ndarray:
    """Sum every run of `window` rows, with the same work per row for any window.

    The rows are cut into segments of `window`, so each run is the tail of one segment and the head of the next.
    Unlike a difference of cumulative sums, that adds nothing from outside the run. The segments are fixed on the
    grid, by the `position` of `values` there, so a run's sum is rounded alike in every block.

    >>> _moving_sums(np.arange(5)[:, None], 3, position=1).ravel()
    array([3., 6., 9.])
    """
    n_rows, n_columns = values.shape
    offset = position % window
    n_segments = (offset + n_rows) // window + 1
    padded = np.zeros((n_segments * window, n_columns))
    padded[offset : offset + n_rows] = values
    segments = padded.reshape(n_segments, window, n_columns)

    # A row's tail runs from it to the end of its segment. Its head is all that comes before it in the segment.
    tails = np.empty_like(segments)
    np.cumsum(segments[:, ::-1], axis=1, out=tails[:, ::-1])
    heads = np.zeros_like(segments)
    np.cumsum(segments[:, :-1], axis=1, out=heads[:, 1:])

    n_runs = n_rows - window + 1
    run_tails = tails.reshape(padded.shape)[offset:]
    run_heads = heads.reshape(padded.shape)[offset + window :]
    return run_tails[:n_runs] + run_heads[:n_runs]


def _rise_per_column(elevation: np.ndarray) -> np.ndarray:
    """Return the rise from one column to the next, at every cell but the outermost.

    It is the mean of the six differences between neighbouring columns in a 3 × 3 window, with double weight on the
    middle row. That is Horn's formula, and it stays exact for a plane when differences are missing.
    """

    def weighted_sum(values: np.ndarray) -> np.ndarray:
        by_row = values[:, :-1] + values[:, 1:]
        return by_row[:-2] + 2 * by_row[1:-1] + by_row[2:]

    differences = np.diff(elevation, axis=1)
    is_known = ~np.isnan(differences)
    weights = weighted_sum(is_known.astype(np.int8))
    return weighted_sum(np.where(is_known, differences, 0)) / np.maximum(weights, 1)


def _cell_shapes(grid: Grid, span: GridSlice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the cells' width and height on the ground in metres, and the cosine of the angle between those sides."""
    nominal_width = np.array(grid.cell_width * metres_per_unit(grid.crs))
    nominal_height = np.array(grid.cell_height * metres_per_unit(grid.crs))
    if grid.crs.geodetic_crs is None:
        return nominal_width, nominal_height, np.array(0.0)
    if grid.crs.is_geographic:
        # All the cells of a row have one shape.
        span = GridSlice(span.top, 0, span.rows, 1)

    with np.errstate(invalid="ignore", divide="ignore"):
        corners = _corners_in_space(grid, span)
        along_rows = np.diff(corners, axis=2)
        along_columns = np.diff(corners, axis=1)
        across = (along_rows[:, :-1] + along_rows[:, 1:]) / 2
        down = (along_columns[:, :, :-1] + along_columns[:, :, 1:]) / 2
        width = np.linalg.norm(across, axis=0)
        height = np.linalg.norm(down, axis=0)
        cosine = (across * down).sum(axis=0) / (width * height)
    # A corner may lie beyond the edge of a world map, and a cell that is centred on a pole has no width.
    has_shape = (np.abs(cosine) < 1) & (width > 1e-9 * nominal_width)
    return (
        np.where(has_shape, width, nominal_width),
        np.where(has_shape, height, nominal_height),
        np.where(has_shape, cosine, 0.0),
    )


def _corners_in_space(grid: Grid, span: GridSlice) -> np.ndarray:
    """Return the cells' corners in metres from the Earth's centre, with shape (3, n_rows + 1, n_columns + 1)."""
    rows = span.top + np.arange(span.rows + 1) - 0.5
    columns = span.left + np.arange(span.columns + 1) - 0.5
    x, y = np.meshgrid(*grid.centres(rows, columns))
    geographic = grid.crs if grid.crs.is_geographic else grid.crs.geodetic_crs
    assert geographic is not None
    assert geographic.ellipsoid is not None
    radians_per_unit = geographic.axis_info[0].unit_conversion_factor
    longitude, latitude = radians_per_unit * np.array(transformer(grid.crs, geographic).transform(x, y))

    major = geographic.ellipsoid.semi_major_metre
    minor = geographic.ellipsoid.semi_minor_metre
    sine, cosine = np.sin(latitude), np.cos(latitude)
    norm = np.hypot(major * cosine, minor * sine)
    from_axis = major**2 * cosine / norm
    return np.array([from_axis * np.cos(longitude), from_axis * np.sin(longitude), minor**2 * sine / norm])
