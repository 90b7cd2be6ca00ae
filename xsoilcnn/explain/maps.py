"""SHAP values as lazy layers. They pass through the one tile function, as bands of a committee that explains."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.lib.stride_tricks import sliding_window_view

from xsoilcnn.cube.frame import Frame
from xsoilcnn.cube.grid import Grid, Span
from xsoilcnn.cube.predictors import flag_attributes
from xsoilcnn.explain.attribution import Attribution
from xsoilcnn.explain.loading import Assignment, load_study
from xsoilcnn.explain.shap import SHAP
from xsoilcnn.explain.study import Batch, Study
from xsoilcnn.explain.variables import Variables
from xsoilcnn.learners.protocol import Engine, Patches, Tile
from xsoilcnn.mapping.lazy import map_lazily
from xsoilcnn.mapping.request import Request
from xsoilcnn.training.bands import Band, Cells
from xsoilcnn.training.ensemble import Committee, Ensemble

# Explained cells along a tile's side. Each costs a hundred predictions or more, so tiles are small.
SIDE = 32
VALUES_PER_TILE = 2**23
CANDIDATE_BACKGROUNDS, CHECKED_ROWS = 500, 16
PLAIN_LAYERS = ("dominant", "prediction", "modelled", "reference")


@dataclass(frozen=True, eq=False)
class _Explaining(Engine):
    """Gives (layer, cell, 1): each variable's value, each one's error, and `PLAIN_LAYERS`; NaN off the stride."""

    study: Study
    method: SHAP
    grid: Grid
    stride: int

    def predict_patches(self, patches: Patches) -> np.ndarray:
        return self._layers(patches.take(slice(None), self.study.window), patches.coordinates)[..., None]

    def predict_tile(self, tile: Tile) -> np.ndarray:
        (rows, columns), place, window = np.nonzero(tile.valid), tile.transform, self.study.window
        left, top = round((place.c - self.grid.west) / place.a), round((place.f - self.grid.north) / place.e)
        chosen = np.flatnonzero(_on_stride(top + rows, self.stride) & _on_stride(left + columns, self.stride))
        coordinates = tile.coordinates
        patches = np.moveaxis(sliding_window_view(tile.channels, (window, window), (0, 1)), 2, -1)
        layers = np.full((2 * len(self.study.variables) + len(PLAIN_LAYERS), len(rows), 1), np.nan, np.float32)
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
class _Explainer(Committee):
    explaining: _Explaining

    @cached_property
    def engine(self) -> Engine:
        return self.explaining


def map_shap(
    request: Request,
    ensemble: Ensemble,
    samples: xr.Dataset | None,
    method: SHAP,
    variables: Variables,
    target: str,
    stride: int,
    probe: bool,
) -> xr.Dataset:
    frame, indexers = _strided(request, stride)
    # All cells take the same draws. Only the seeds' mean is mapped, so they can divide the draws among them.
    method = replace(method, tolerance=0, max_draws=max(2, math.ceil(method.max_draws / len(ensemble.final.members))))
    study = _checked_study(ensemble, samples, method, variables, target)
    final, names = ensemble.final, variables.names
    explaining = _Explaining(study, method, request.layers.grid, stride)
    explainer = _Explainer(final.learner, final.encoding, final.members, final.clamps, explaining)
    count = 2 * len(names) + len(PLAIN_LAYERS)
    bands = tuple(Band(f"layer {n}", {}, (partial(_layer, explainer, n),)) for n in range(count))
    tile = request.tile or (min(SIDE * stride, math.isqrt(VALUES_PER_TILE // max(count, request.depth))),) * 2
    maps = map_lazily(replace(request, bands=replace(request.bands, bands=bands), tile=tile), ensemble, probe)
    layers = [maps[band.name].isel(indexers).variable for band in bands]
    stacks = (xr.Variable.concat(layers[start : start + len(names)], "variable") for start in (0, len(names)))
    found = dict(zip(["shap", "shap_se", *PLAIN_LAYERS], [*stacks, *layers[2 * len(names) :]], strict=True))
    for name, attrs in _attributes(ensemble, target, names).items():
        found[name].attrs = attrs
    result = frame.dataset(found).assign_coords(maps.drop_dims(request.frame.dims).drop_vars("spatial_ref").coords)
    described = {"title": f"SHAP values of {target}", "estimator": method.estimator, "stride": stride}
    return result.assign_coords(variable=np.array(names, object)).assign_attrs(maps.attrs | described)


def _checked_study(
    ensemble: Ensemble, samples: xr.Dataset | None, method: SHAP, variables: Variables, target: str
) -> Study:
    """A part for each seed, with backgrounds of its own, once the estimator has been seen to add up on some."""
    final, reference = ensemble.final, ensemble.own.dissimilarity.reference
    size = min(method.backgrounds, method.max_draws * len(final.members), len(reference))
    rows = _typical_rows(reference, size, method.random_state)
    shares = np.resize(rows, (len(final.members), min(size, method.max_draws)))
    lines = ensemble.training.iloc[rows[:CHECKED_ROWS]].set_index("sample")
    assignments = [
        Assignment(replace(final, members=(member,)), lines if member is final.members[0] else lines[:0], share)
        for member, share in zip(final.members, shares, strict=True)
    ]
    study = load_study(ensemble, samples, assignments, variables, target)[0]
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


def _strided(request: Request, stride: int) -> tuple[Frame, dict[Any, slice]]:
    """The frame of every `stride`-th cell, and the selection that leads to it from the request's."""
    span, frame, grid = request.span, request.frame, request.frame.grid
    rows, columns = (
        np.flatnonzero(_on_stride(start + np.arange(size), stride))
        for start, size in [(span.top, span.rows), (span.left, span.columns)]
    )
    if not len(rows) or not len(columns):
        raise ValueError(f"stride={stride} leaves none of the {span.rows} × {span.columns} cells. Use a smaller one.")
    outer = frame.slices(Span(rows[0], columns[0], rows[-1] - rows[0] + 1, columns[-1] - columns[0] + 1))
    down, across = (slice(own.start, own.stop, stride) for own in outer)
    (x, y), width, height = grid.centres(rows[0], columns[0]), stride * grid.cell_width, stride * grid.cell_height
    coarse = Grid(float(x - width / 2), float(y + height / 2), width, height, len(rows), len(columns), grid.crs)
    return Frame(coarse, frame.y[down], frame.x[across], frame.steps), {frame.dims[0]: down, frame.dims[1]: across}


def _layer(explainer: Committee, layer: int, cells: Cells) -> np.ndarray:
    return cells.members(explainer)[layer, :, 0]


def _attributes(ensemble: Ensemble, target: str, names: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    recipe, transform = ensemble.recipe, ensemble.transform[target].name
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
