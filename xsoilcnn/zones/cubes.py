"""Cubes and predicted maps as input to a zoning, and its lazy map."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr

from xsoilcnn._core.checks import join_names
from xsoilcnn._core.workers import as_one_key, chunk_edges, merged_in_tree
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.predictors import flag_attributes, is_categorical
from xsoilcnn.cube.tiles import choose_tile, map_tiles
from xsoilcnn.geo.grid import Grid
from xsoilcnn.soilgrids.catalogue import PROPERTIES
from xsoilcnn.zones.classifier import Classifier
from xsoilcnn.zones.columns import Column, match_columns

# A spatially even sample of a cube's complete cells, in one pass and whatever its chunks.
#
# Every cell has a rank in Bayer's dither matrix, whose lowest ranks form a lattice of any wanted density. So the lowest
# ranks among the complete cells are even over the land, however little of the grid that is, and each chunk can offer
# its own without knowing the others.


BITS = 26  # per axis, which float64 ranks hold exactly

Mask = Callable[[np.ndarray], np.ndarray]


def even_sample(stack: da.Array, grid: Grid, size: int, seed: int, mask: Mask | None = None) -> np.ndarray:
    """Up to `size` cells of a (1, layer, row, column) stack, as columns of: x, y and the layers' values.

    `mask` sets further (layer, cell) values to NaN.
    """
    offsets = np.random.default_rng(seed).integers(2**BITS, size=2)
    down, across = (_mirrored(np.arange(n) + offset) for n, offset in zip(grid.shape, offsets, strict=True))
    rows, columns = ([np.arange(*edges) for edges in chunk_edges(sizes)] for sizes in stack.chunks[2:])
    offers = [
        dask.delayed(partial(_offer, grid, size, mask, rows[i], columns[j], down[rows[i]], across[columns[j]]))(block)
        for (_, _, i, j), block in np.ndenumerate(stack.to_delayed())
    ]
    _, row, column, *values = merged_in_tree(partial(_lowest, size), offers).compute()
    return np.array([*grid.centres(row, column), *values])[:, np.lexsort([column, row])]


def _mirrored(positions: np.ndarray) -> np.ndarray:
    """The bits in reverse, with a gap beside each for the other axis."""
    return np.sum([((positions >> bit) & 1) << (2 * (BITS - 1 - bit)) for bit in range(BITS)], axis=0)


def _offer(
    grid: Grid,
    size: int,
    mask: Mask | None,
    rows: np.ndarray,
    columns: np.ndarray,
    down: np.ndarray,
    across: np.ndarray,
    block: np.ndarray,
) -> np.ndarray:
    """The lowest cells of a chunk, as columns of: rank, row, column and values."""
    values = block.reshape(block.shape[1], -1)
    ranks = ((down[:, None] ^ across) << 1 | down[:, None]) + 0.5
    if grid.crs.is_geographic:
        # Cells shrink towards the poles, and their chance with them.
        ranks /= np.cos(np.radians(grid.centres(rows, columns)[1].clip(-90, 90)))[:, None]
    cells = np.flatnonzero(np.isfinite(mask(values) if mask else values).all(axis=0))
    if len(cells) > size:
        cells = cells[np.argpartition(ranks.ravel()[cells], size)[:size]]
    return np.vstack(
        [ranks.ravel()[cells], rows[cells // len(columns)], columns[cells % len(columns)], values[:, cells]]
    )


def _lowest(size: int, *offers: np.ndarray) -> np.ndarray:
    cells = np.hstack(offers)
    return cells[:, np.argsort(cells[0], kind="stable")[:size]]


# A cell is so little work that smaller tiles would spend their time in the scheduler.
TILE = (512, 1024)
ESTIMATES = ("ensemble_median", "ensemble_mean", "smeared_mean")
MAP_BANDS = re.compile(
    r"(ensemble|smeared|pi\d\w*|di|aoa)(_.+)?|lpd|valid_mask|unseen_classes|expected_error|finished", re.DOTALL
)


class SoilLayers:
    """A cube with one layer per variable and depth.

    A `depth` dimension is split into ``name|depth``. A map's estimate is split into layers named after its targets,
    and its other bands into ``band_target``.

    Attributes
    ----------
    properties
        The layers that are zoned by default: not classes, nor a map's intervals and diagnostics.
    """

    def __init__(self, cube: xr.Dataset) -> None:
        estimate = next((name for name in ESTIMATES if name in cube), None)
        self._parts: dict[str, list[str]] = {}
        self.properties: list[str] = []
        # A zoning settles undeclared nodata when it is fitted, and keeps that.
        flat, given = cube, Layers(cube, declared_only=True)
        for name in given.on_grid:
            own = _split(cube[name], name == estimate)
            if name not in own:
                if taken := [part for part in own if part in flat.variables]:
                    raise ValueError(
                        f"{name!r} splits into {join_names(taken)}, which the cube has already. Rename those."
                    )
                flat, self._parts[name] = flat.drop_vars(name).assign(own), [Column.of(part).variable for part in own]
            if name == estimate or not ((estimate and MAP_BANDS.fullmatch(name)) or is_categorical(cube[name].attrs)):
                self.properties += own
        self.layers = given if flat is cube else Layers(flat, declared_only=True)
        self.names = self.layers.on_grid

    def expand(self, variables: Sequence[str] | None) -> list[str] | None:
        """Replace each band that was split by the variables that it became."""
        return None if variables is None else [own for name in variables for own in self._parts.get(name, [name])]

    def stack(self, names: Sequence[str]) -> da.Array:
        """The lazy, north-up (1, layer, row, column) values."""
        layers = self.layers
        if classes := [name for name in names if is_categorical(layers.attrs(name))]:
            raise ValueError(f"{join_names(classes)} holds classes, whose codes are no distances. Leave it out.")
        if layers.steps(names) > 1:
            raise ValueError(
                f"The cube has {layers.steps(names)} steps along {layers.time!r}, and zones are made for one. "
                "Select one, or average over them."
            )
        own = layers.only(names)
        tile = choose_tile(own.grid.shape, len(names), TILE) if own.is_in_memory(names) else own.tile(len(names))
        return own.stack(names, own.frame.chunks(tile))

    def are_converted(self, names: Sequence[str]) -> bool:
        """Whether every layer of SoilGrids among `names` says that it is in conventional units."""
        columns = [own for own in map(Column.of, names) if own.divisor != 1]
        return all(self.layers.attrs(own.name).get("units") == PROPERTIES[own.code].units for own in columns)


def map_zones(cube: xr.Dataset, classifier: Classifier, convert: bool | None) -> xr.Dataset:
    soil, mixture = SoilLayers(cube), classifier.mixture
    names, frame = match_columns(classifier.columns, soil.names, "The cube"), soil.layers.frame
    convert = False if convert is None and soil.are_converted(names) else convert
    shared = as_one_key(classifier, "zones")
    planes = map_tiles(_tile, soil.stack(names), frame.grid, 0, 2 + mixture.n_components, zones=shared, convert=convert)
    planes, numbers = frame.flip(planes[0]), list(range(1, mixture.n_components + 1))
    flags = flag_attributes([f"zone_{number}" for number in numbers], first=1)
    variables = {
        "zone": xr.Variable(frame.dims, planes[0], {"long_name": "Soil zone"} | flags),
        "posterior": xr.Variable(("zone_number", *frame.dims), planes[2:], {"long_name": "Probability of the zone"}),
        "uncertainty": xr.Variable(frame.dims, planes[1], {"long_name": "1 − the largest posterior"}),
    }
    source = f"xsoilcnn Gaussian mixture, {mixture.family}, of {', '.join(classifier.columns)}"
    return frame.dataset(variables).assign_coords(zone_number=numbers).assign_attrs(title="Soil zones", source=source)


def _tile(block: np.ndarray, transform: Any, zones: Classifier, convert: bool | None) -> np.ndarray:
    return zones.planes(block, convert)


def _split(band: xr.DataArray, is_estimate: bool) -> dict[str, xr.Variable]:
    layers = {str(band.name): band}
    if "target" in band.dims:
        prefix = "" if is_estimate else f"{band.name}_"
        layers = {f"{prefix}{target}": band.isel(target=i) for i, target in enumerate(band["target"].values)}
    if "depth" in band.dims:
        depths = list(enumerate(band["depth"].values))
        layers = {f"{name}|{depth}": own.isel(depth=i) for name, own in layers.items() for i, depth in depths}
    return {name: own.variable for name, own in layers.items()}
