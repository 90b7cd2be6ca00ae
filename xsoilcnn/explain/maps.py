"""SHAP values as lazy layers, or at samples. They take a prediction's way, as bands of a committee that explains."""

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
from xsoilcnn.explain.shap import SHAP
from xsoilcnn.explain.variables import Groups, Variables
from xsoilcnn.geo.coordinates import GridCoords
from xsoilcnn.geo.grid import Grid, GridSlice
from xsoilcnn.learners.inputs import Patches, Tile
from xsoilcnn.learners.protocol import Engine
from xsoilcnn.mapping.lazy import map_lazily
from xsoilcnn.mapping.request import Request
from xsoilcnn.mapping.tile import predict_samples

# Explained cells along a tile's side. Each costs a hundred predictions or more, so tiles are small.
SIDE = 32
VALUES_PER_TILE = 2**23
CANDIDATE_BACKGROUNDS, CHECKED_ROWS = 500, 16
PLAIN_LAYERS = ("dominant", "prediction", "modelled", "reference")


@dataclass(frozen=True, eq=False)
class _Explaining(Engine):
    """Gives (layer, cell, 1): each variable's value, each one's error, and `PLAIN_LAYERS`; NaN off the stride."""

    study: ExplainData
    method: SHAP
    grid: Grid | None
    stride: int

    @property
    def n_layers(self) -> int:
        return 2 * len(self.study.variables) + len(PLAIN_LAYERS)

    def predict_patches(self, patches: Patches) -> np.ndarray:
        parts = np.array_split(np.arange(len(patches)), -(-len(patches) // self.study.rows_per_batch(256)))
        layers = [self._layers(patches.take(own, self.study.window), patches.coordinates[own]) for own in parts]
        return np.hstack(layers)[..., None]

    def predict_tile(self, tile: Tile) -> np.ndarray:
        assert self.grid is not None
        (rows, columns), place, window = np.nonzero(tile.valid), tile.transform, self.study.window
        left, top = round((place.c - self.grid.west) / place.a), round((place.f - self.grid.north) / place.e)
        chosen = np.flatnonzero(_on_stride(top + rows, self.stride) & _on_stride(left + columns, self.stride))
        coordinates = tile.coordinates
        patches = np.moveaxis(sliding_window_view(tile.channels, (window, window), (0, 1)), 2, -1)
        layers = np.full((self.n_layers, len(rows), 1), np.nan, np.float32)
        size = self.study.rows_per_batch(256)
        for part in (chosen[start : start + size] for start in range(0, len(chosen), size)):
            cells = np.ascontiguousarray(patches[rows[part], columns[part]])
            layers[:, part, 0] = self._layers(cells, coordinates[part])
        return layers

    def _layers(self, cells: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        batches = (Batch(self.study, part, cells, coordinates) for part in range(len(self.study.parts)))
        found = Attribution.of_members(list(map(self.method.job(), batches)))
        outputs = np.concatenate([inspector.outputs(cells, coordinates) for inspector in self.study.inspectors])
        values, median = found.adding_up().mean(axis=0).T, self.study.mapped(0, outputs)
        ends = found.prediction.mean(axis=0), found.reference.mean(axis=0)
        return np.vstack([values, found.se.T, np.abs(values).argmax(axis=0), median, *ends])


@dataclass(frozen=True, eq=False)
class _Explainer(SeedEnsemble):
    explaining: _Explaining

    @cached_property
    def engine(self) -> Engine:
        return self.explaining


@dataclass(frozen=True, eq=False)
class Explanation:
    """What is to be explained, at cells or at samples alike."""

    ensemble: FittedModel
    method: SHAP
    variables: Variables
    samples: xr.Dataset | None
    target: str

    @classmethod
    def of(
        cls, ensemble: FittedModel, method: Method, groups: Groups, samples: xr.Dataset | None, target: str
    ) -> "Explanation":
        if not isinstance(method, SHAP):
            raise TypeError(f"Only SHAP has a value at each cell, so {method.name} has no map. Use model.importance.")
        variables = method.variables(ensemble, groups)
        method = method.settled(ensemble.final, variables)
        # All cells take the same draws. Only the seeds' mean is mapped, so they can divide the draws among them.
        draws = max(2, math.ceil(method.max_draws / len(ensemble.final.members)))
        return cls(ensemble, replace(method, tolerance=0, max_draws=draws), variables, samples, target)

    def bands(self, grid: Grid | None = None, stride: int = 1) -> tuple[Band, ...]:
        final, study = self.ensemble.final, _checked_study(self)
        explaining = _Explaining(study, self.method, grid, stride)
        explainer = _Explainer(final.learner, final.encoding, final.members, final.clamps, explaining)
        return tuple(Band(f"layer {n}", {}, (partial(_layer, explainer, n),)) for n in range(explaining.n_layers))

    def named(self, layers: list[xr.Variable]) -> dict[str, xr.Variable]:
        """The result's variables, from the values of `bands`."""
        count = len(self.variables)
        stacks = (xr.Variable.concat(layers[start : start + count], "variable") for start in (0, count))
        found = dict(zip(["shap", "shap_se", *PLAIN_LAYERS], [*stacks, *layers[2 * count :]], strict=True))
        for name, attrs in _attributes(self.ensemble, self.target, self.variables.names).items():
            found[name].attrs = attrs
        return found

    def described(self, result: xr.Dataset) -> xr.Dataset:
        result = result.assign_coords(variable=np.array(self.variables.names, object))
        return result.assign_attrs(title=f"SHAP values of {self.target}", estimator=self.method.estimator)


def map_shap(request: Request, explanation: Explanation, stride: int, probe: bool) -> xr.Dataset:
    frame, indexers = _strided(request, stride)
    bands = explanation.bands(request.layers.grid, stride)
    tile = request.tile or (min(SIDE * stride, math.isqrt(VALUES_PER_TILE // max(len(bands), request.depth))),) * 2
    request = replace(request, bands=replace(request.bands, bands=bands), tile=tile)
    maps = map_lazily(request, explanation.ensemble, probe)
    result = frame.dataset(explanation.named([maps[band.name].isel(indexers).variable for band in bands]))
    result = result.assign_coords(maps.drop_dims(request.frame.dims).drop_vars("spatial_ref").coords)
    return explanation.described(result.assign_attrs(maps.attrs, stride=stride))


def shap_at_samples(at: xr.Dataset, explanation: Explanation) -> xr.Dataset:
    ensemble, bands = explanation.ensemble, explanation.bands()
    found = predict_samples(at, ensemble, replace(model_bands(ensemble, "ensemble_median"), bands=bands))
    layers = explanation.named([found[band.name].variable for band in bands])
    coords = found.drop_vars([*layers, "variable"], errors="ignore").coords
    return explanation.described(xr.Dataset(layers, coords, found.attrs))


def _checked_study(explanation: Explanation) -> ExplainData:
    """A part for each seed, with backgrounds of its own, once the estimator has been seen to add up on some."""
    ensemble, method, target = explanation.ensemble, explanation.method, explanation.target
    final, reference = ensemble.final, ensemble.primary_cv.dissimilarity.reference
    size = min(method.backgrounds, method.max_draws * len(final.members), len(reference))
    rows = _typical_rows(reference, size, method.random_state)
    shares = np.resize(rows, (len(final.members), min(size, method.max_draws)))
    lines = ensemble.training_predictions(target).iloc[rows[:CHECKED_ROWS]]
    assignments = [
        Assignment(replace(final, members=(member,)), lines if member is final.members[0] else lines[:0], share)
        for member, share in zip(final.members, shares, strict=True)
    ]
    study = load_explain_data(ensemble, explanation.samples, assignments, explanation.variables, target)[0]
    # Unlike cells, rows draw independently of each other, as the check assumes.
    checked = [study.batch(part, study.parts[0].rows) for part in range(len(study.parts))]
    method.require_adding_up([Attribution.of_members(list(map(method.job(), checked)))])
    return study


def _typical_rows(reference: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Of many random sets of training rows, the one whose mean is nearest to that of all.

    Every cell meets the same few backgrounds, so their chance offset would shift whole layers.
    """
    rng, spread = np.random.default_rng(seed), reference.std(axis=0)
    candidates = (rng.choice(len(reference), size, replace=False) for _ in range(CANDIDATE_BACKGROUNDS))
    return min(candidates, key=lambda rows: float(np.linalg.norm(reference[rows].mean(axis=0) / spread)))


def _on_stride(positions: np.ndarray, stride: int) -> np.ndarray:
    """Counted on the whole cube, so that the maps of two extents share their cells."""
    return positions % stride == stride // 2


def _strided(request: Request, stride: int) -> tuple[GridCoords, dict[Any, slice]]:
    """The frame of every `stride`-th cell, and the selection that leads to it from the request's."""
    span, frame, grid = request.span, request.frame, request.frame.grid
    rows, columns = (
        np.flatnonzero(_on_stride(start + np.arange(size), stride))
        for start, size in [(span.top, span.rows), (span.left, span.columns)]
    )
    if not len(rows) or not len(columns):
        raise ValueError(f"stride={stride} leaves none of the {span.rows} × {span.columns} cells. Use a smaller one.")
    outer = frame.slices(GridSlice(rows[0], columns[0], rows[-1] - rows[0] + 1, columns[-1] - columns[0] + 1))
    down, across = (slice(own.start, own.stop, stride) for own in outer)
    (x, y), width, height = grid.centres(rows[0], columns[0]), stride * grid.cell_width, stride * grid.cell_height
    coarse = Grid(float(x - width / 2), float(y + height / 2), width, height, len(rows), len(columns), grid.crs)
    return GridCoords(coarse, frame.y[down], frame.x[across], frame.steps), {frame.dims[0]: down, frame.dims[1]: across}


def _layer(explainer: SeedEnsemble, layer: int, distribution: Distribution) -> np.ndarray:
    return distribution.outputs(explainer)[layer, :, 0]


def _attributes(ensemble: FittedModel, target: str, names: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    recipe, transform = ensemble.recipe, ensemble.target_set[target].name
    modelled, units = f"{transform}({target})", recipe.units[recipe.targets.index(target)]
    modelled, scale = (modelled, {"units": "1"}) if transform else (target, {"units": units})
    adds_up = "Summed over the variables and added to `reference`, they give `modelled`."
    flags = flag_attributes(names)
    return {
        "shap": {"long_name": f"SHAP value, in {modelled}", "comment": adds_up} | scale,
        "shap_se": {"long_name": "standard error of the SHAP value, from drawing"} | scale,
        "dominant": {"long_name": "variable with the largest absolute SHAP value", "units": "1"} | flags,
        "prediction": {"long_name": f"{target}: median of the seeds", "units": units},
        "modelled": {"long_name": f"{modelled}: mean of the seeds, which the values explain"} | scale,
        "reference": {"long_name": f"{modelled}: mean prediction of the backgrounds, at this place"} | scale,
    }
