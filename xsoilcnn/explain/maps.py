"""SHAP values as lazy map layers, or at samples.

They are computed by the code that maps predictions. It is handed an ensemble whose engine returns SHAP layers in
place of the seeds' outputs, and one band for each of those layers.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.lib.stride_tricks import sliding_window_view

from xsoilcnn.bands.band_set import Band
from xsoilcnn.bands.catalogue import model_bands
from xsoilcnn.bands.distribution import Distribution
from xsoilcnn.cube.predictors import flag_attributes
from xsoilcnn.ensemble.fitted_model import FittedModel, SeedEnsemble
from xsoilcnn.explain.attribution import Attribution
from xsoilcnn.explain.data import Batch, ExplainData
from xsoilcnn.explain.loading import Assignment, load_explain_data
from xsoilcnn.explain.runner import Method
from xsoilcnn.explain.shap import SHAP, attribute_batch, require_additive
from xsoilcnn.explain.variables import Groups, Variables
from xsoilcnn.geo.coordinates import GridCoords
from xsoilcnn.geo.grid import Grid, GridSlice
from xsoilcnn.learners.inputs import Patches, Tile
from xsoilcnn.learners.protocol import Engine
from xsoilcnn.mapping.lazy import map_lazily
from xsoilcnn.mapping.request import MapRequest
from xsoilcnn.mapping.tile import predict_samples

# Each explained cell costs a hundred predictions or more, so tiles are small.
EXPLAINED_CELLS_PER_SIDE = 32
# With a large stride, memory limits a tile instead.
MAX_VALUES_PER_TILE = 2**23
MAX_ROWS_PER_BATCH = 256
# The number of random sets of backgrounds from which the most typical one is chosen.
N_CANDIDATE_SETS = 500
# The number of training rows at which the values must add up before anything is mapped.
N_CHECKED_ROWS = 16
# The layers that have one value for a cell, and not one for each variable.
SINGLE_LAYERS = ("dominant", "prediction", "modelled", "reference")


@dataclass(frozen=True, eq=False)
class Explanation:
    """What is to be explained and how, at the cells of a map or at samples alike.

    Attributes
    ----------
    samples
        The samples that the model was trained on, which hold the backgrounds' patches.
    """

    fitted: FittedModel
    method: SHAP
    variables: Variables
    samples: xr.Dataset | None
    target: str

    @classmethod
    def from_arguments(
        cls, fitted: FittedModel, method: Method, groups: Groups, samples: xr.Dataset | None, target: str
    ) -> "Explanation":
        """Check the user's arguments, and fix the estimator and the number of draws."""
        if not isinstance(method, SHAP):
            raise TypeError(f"Only SHAP has a value at each cell, so {method.name} has no map. Use model.importance.")
        variables = method.variables(fitted, groups)
        method = method.resolve(fitted.final, variables)
        # All cells take the same draws. Only the seeds' mean is mapped, so the seeds can divide the draws among them.
        draws_per_seed = max(2, math.ceil(method.max_draws / len(fitted.final.members)))
        return cls(fitted, replace(method, tolerance=0, max_draws=draws_per_seed), variables, samples, target)


def map_shap(request: MapRequest, explanation: Explanation, stride: int, probe: bool) -> xr.Dataset:
    """Return lazy SHAP layers at every `stride`-th cell of the request, along both axes."""
    coarse_coords, indexers = _strided_coords(request, stride)
    bands = _shap_bands(explanation, request.layers.grid, stride)
    affordable_side = math.isqrt(MAX_VALUES_PER_TILE // max(len(bands), request.values_per_cell))
    side = min(EXPLAINED_CELLS_PER_SIDE * stride, affordable_side)
    request = replace(request, bands=replace(request.bands, bands=bands), tile_shape=request.tile_shape or (side, side))

    maps = map_lazily(request, explanation.fitted, probe)
    layers = [maps[band.name].isel(indexers).variable for band in bands]
    result = coarse_coords.dataset(_name_layers(explanation, layers))
    non_spatial_coords = maps.drop_dims(request.coords.dims).drop_vars("spatial_ref").coords
    result = result.assign_coords(non_spatial_coords).assign_attrs(maps.attrs, stride=stride)
    return _add_metadata(explanation, result)


def shap_at_samples(at: xr.Dataset, explanation: Explanation) -> xr.Dataset:
    """Return the layers of a SHAP map at the samples `at`."""
    fitted = explanation.fitted
    bands = _shap_bands(explanation, grid=None, stride=1)
    band_set = replace(model_bands(fitted, "ensemble_median"), bands=bands)
    predicted = predict_samples(at, fitted, band_set)
    layers = _name_layers(explanation, [predicted[band.name].variable for band in bands])
    coords = predicted.drop_vars([*layers, "variable"], errors="ignore").coords
    return _add_metadata(explanation, xr.Dataset(layers, coords, predicted.attrs))


@dataclass(frozen=True, eq=False)
class _ShapEngine(Engine):
    """An engine that returns SHAP layers, of shape (n_layers, n_cells, 1), in place of the seeds' outputs.

    The layers are each variable's value, then each variable's standard error, and then `SINGLE_LAYERS`.

    Attributes
    ----------
    data
        It holds each seed as an ensemble by itself, with its own backgrounds.
    grid, stride
        The whole cube's grid, or None at samples. Only the cells that lie on the stride are explained.
    """

    data: ExplainData
    method: SHAP
    grid: Grid | None
    stride: int

    @property
    def n_layers(self) -> int:
        return 2 * len(self.data.variables) + len(SINGLE_LAYERS)

    def predict_patches(self, patches: Patches) -> np.ndarray:
        n_batches = math.ceil(len(patches) / self.data.rows_per_batch(MAX_ROWS_PER_BATCH))
        by_batch = []
        for rows in np.array_split(np.arange(len(patches)), n_batches):
            by_batch.append(self._explain(patches.take(rows, self.data.window), patches.coordinates[rows]))
        return np.hstack(by_batch)[..., None]

    def predict_tile(self, tile: Tile) -> np.ndarray:
        assert self.grid is not None
        rows, columns = np.nonzero(tile.valid)
        left = round((tile.transform.c - self.grid.west) / tile.transform.a)
        top = round((tile.transform.f - self.grid.north) / tile.transform.e)
        explained = np.flatnonzero(_is_on_stride(top + rows, self.stride) & _is_on_stride(left + columns, self.stride))

        coordinates = tile.coordinates
        window = self.data.window
        # A view of shape (y, x, window, window, n_channels).
        patches = np.moveaxis(sliding_window_view(tile.channels, (window, window), axis=(0, 1)), 2, -1)
        layers = np.full((self.n_layers, len(rows), 1), np.nan, np.float32)
        batch_size = self.data.rows_per_batch(MAX_ROWS_PER_BATCH)
        for start in range(0, len(explained), batch_size):
            in_batch = explained[start : start + batch_size]
            cells = np.ascontiguousarray(patches[rows[in_batch], columns[in_batch]])
            layers[:, in_batch, 0] = self._explain(cells, coordinates[in_batch])
        return layers

    def _explain(self, cells: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        """Return the layers of encoded patches, of shape (n_layers, n_patches)."""
        n_seeds = len(self.data.folds)
        by_seed = [attribute_batch(self.method, Batch(self.data, seed, cells, coordinates)) for seed in range(n_seeds)]
        attribution = Attribution.from_seeds(by_seed)
        values = attribution.additive_values().mean(axis=0).T
        dominant = np.abs(values).argmax(axis=0)
        outputs = np.concatenate([inspector.outputs(cells, coordinates) for inspector in self.data.inspectors])
        prediction = self.data.map_median(0, outputs)
        modelled = attribution.prediction.mean(axis=0)
        reference = attribution.reference.mean(axis=0)
        return np.vstack([values, attribution.se.T, dominant, prediction, modelled, reference])


@dataclass(frozen=True, eq=False)
class _ShapEnsemble(SeedEnsemble):
    """The final ensemble, with a `_ShapEngine` in place of its learner's engine."""

    shap_engine: _ShapEngine

    @cached_property
    def engine(self) -> Engine:
        return self.shap_engine


def _shap_bands(explanation: Explanation, grid: Grid | None, stride: int) -> tuple[Band, ...]:
    """Load the backgrounds, and return a band for each layer of a `_ShapEngine`."""
    data = _load_backgrounds(explanation)
    _check_estimator(explanation.method, data)
    engine = _ShapEngine(data, explanation.method, grid, stride)
    final = explanation.fitted.final
    ensemble = _ShapEnsemble(final.learner, final.encoding, final.members, final.clamps, engine)
    return tuple(
        Band(f"layer {layer}", {}, (partial(_read_layer, ensemble, layer),)) for layer in range(engine.n_layers)
    )


def _read_layer(ensemble: _ShapEnsemble, layer: int, distribution: Distribution) -> np.ndarray:
    return distribution.outputs(ensemble)[layer, :, 0]


def _load_backgrounds(explanation: Explanation) -> ExplainData:
    """Return data in which each seed is an ensemble by itself, with its own share of the backgrounds.

    The first seed also holds a few training rows to explain, for `_check_estimator`.
    """
    fitted = explanation.fitted
    method = explanation.method
    members = fitted.final.members
    training_centres = fitted.primary_cv.dissimilarity.reference
    n_backgrounds = min(method.backgrounds, method.max_draws * len(members), len(training_centres))
    backgrounds = _choose_typical_rows(training_centres, n_backgrounds, method.random_state)
    # If there are too few backgrounds to go round, they are repeated.
    backgrounds_by_seed = np.resize(backgrounds, (len(members), min(n_backgrounds, method.max_draws)))

    checked_rows = fitted.training_predictions(explanation.target).iloc[backgrounds[:N_CHECKED_ROWS]]
    assignments = []
    for seed, member in enumerate(members):
        rows = checked_rows if seed == 0 else checked_rows[:0]
        assignments.append(Assignment(replace(fitted.final, members=(member,)), rows, backgrounds_by_seed[seed]))
    data, _ = load_explain_data(fitted, explanation.samples, assignments, explanation.variables, explanation.target)
    return data


def _choose_typical_rows(centres: np.ndarray, n_rows: int, seed: int) -> np.ndarray:
    """Return, of many random sets of training rows, the one whose mean is nearest to that of all the rows.

    Every cell meets the same few backgrounds, so their chance offset would shift whole layers. The `centres` are
    encoded, so their mean over all rows is 0.
    """
    rng = np.random.default_rng(seed)
    spread = centres.std(axis=0)

    def offset(rows: np.ndarray) -> float:
        return float(np.linalg.norm(centres[rows].mean(axis=0) / spread))

    candidates = (rng.choice(len(centres), n_rows, replace=False) for _ in range(N_CANDIDATE_SETS))
    return min(candidates, key=offset)


def _check_estimator(method: SHAP, data: ExplainData) -> None:
    """Raise ArithmeticError unless the values add up at a few training rows.

    Map cells would not do, since they share their draws and the check takes the rows to be independent.
    """
    rows = data.folds[0].rows
    by_seed = [attribute_batch(method, data.batch(seed, rows)) for seed in range(len(data.folds))]
    require_additive(method, [Attribution.from_seeds(by_seed)])


def _is_on_stride(positions: np.ndarray, stride: int) -> np.ndarray:
    """Mark the rows or columns that are explained. Count them on the whole cube, so that extents share their cells."""
    return positions % stride == stride // 2


def _strided_coords(request: MapRequest, stride: int) -> tuple[GridCoords, dict[Any, slice]]:
    """Return the coordinates of the explained cells, and the indexers that select them from the requested map."""
    span = request.extent
    coords = request.coords
    rows = np.flatnonzero(_is_on_stride(span.top + np.arange(span.rows), stride))
    columns = np.flatnonzero(_is_on_stride(span.left + np.arange(span.columns), stride))
    if not len(rows) or not len(columns):
        raise ValueError(f"stride={stride} leaves none of the {span.rows} × {span.columns} cells. Use a smaller one.")

    first_to_last = GridSlice(rows[0], columns[0], rows[-1] - rows[0] + 1, columns[-1] - columns[0] + 1)
    y_range, x_range = coords.slices(first_to_last)
    y_slice = slice(y_range.start, y_range.stop, stride)
    x_slice = slice(x_range.start, x_range.stop, stride)

    # Each explained cell is the centre of a coarse cell.
    grid = coords.grid
    x, y = grid.centres(rows[0], columns[0])
    cell_width = stride * grid.cell_width
    cell_height = stride * grid.cell_height
    west = float(x - cell_width / 2)
    north = float(y + cell_height / 2)
    coarse_grid = Grid(west, north, cell_width, cell_height, len(rows), len(columns), grid.crs)
    coarse_coords = GridCoords(coarse_grid, coords.y[y_slice], coords.x[x_slice], coords.steps)
    y_dim, x_dim = coords.dims
    return coarse_coords, {y_dim: y_slice, x_dim: x_slice}


def _name_layers(explanation: Explanation, layers: list[xr.Variable]) -> dict[str, xr.Variable]:
    """Convert the layers of a `_ShapEngine` to the result's data variables, with their attributes."""
    n_variables = len(explanation.variables)
    named = {
        "shap": xr.Variable.concat(layers[:n_variables], "variable"),
        "shap_se": xr.Variable.concat(layers[n_variables : 2 * n_variables], "variable"),
    }
    named.update(zip(SINGLE_LAYERS, layers[2 * n_variables :], strict=True))
    for name, attrs in _layer_attributes(explanation).items():
        named[name].attrs = attrs
    return named


def _layer_attributes(explanation: Explanation) -> dict[str, dict[str, Any]]:
    target = explanation.target
    recipe = explanation.fitted.recipe
    native_units = recipe.units[recipe.targets.index(target)]
    transform = explanation.fitted.target_set[target].name
    modelled = f"{transform}({target})" if transform else target
    units = "1" if transform else native_units
    return {
        "shap": {
            "long_name": f"SHAP value, in {modelled}",
            "comment": "Summed over the variables and added to `reference`, they give `modelled`.",
            "units": units,
        },
        "shap_se": {"long_name": "standard error of the SHAP value, from drawing", "units": units},
        "dominant": {
            "long_name": "variable with the largest absolute SHAP value",
            "units": "1",
            **flag_attributes(explanation.variables.names),
        },
        "prediction": {"long_name": f"{target}: median of the seeds", "units": native_units},
        "modelled": {"long_name": f"{modelled}: mean of the seeds, which the values explain", "units": units},
        "reference": {"long_name": f"{modelled}: mean prediction of the backgrounds, at this place", "units": units},
    }


def _add_metadata(explanation: Explanation, result: xr.Dataset) -> xr.Dataset:
    """Add the variables' names, a title and the estimator."""
    result = result.assign_coords(variable=np.array(explanation.variables.names, object))
    return result.assign_attrs(title=f"SHAP values of {explanation.target}", estimator=explanation.method.estimator)
