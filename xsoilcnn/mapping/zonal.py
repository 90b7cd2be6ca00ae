"""Sums over regions, one chunk of a map at a time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd

from xsoilcnn._core.display import dask_progress_bar
from xsoilcnn._core.workers import as_one_key, chunk_edges, merged_in_tree
from xsoilcnn.geo.geodesy import Space, cell_areas
from xsoilcnn.geo.grid import Grid, GridSlice, transformer
from xsoilcnn.geo.regions import covered_cells, within
from xsoilcnn.uncertainty.aggregation import ErrorSize, block_sums

# About how many squares a region's cells are lumped into, and the most that its outline may cross.
LUMPS, LUMPS_ON_OUTLINE = 400, 1500


@dataclass(frozen=True, eq=False)
class Sums:
    """A region's, or a part's. `by_plane` holds the mapped area, the total, the area outside the AOA, and that of gaps.

    `lumps` is (square, plane, sum), for the squares of the grid numbered `squares`.
    """

    by_plane: np.ndarray
    squares: np.ndarray
    lumps: np.ndarray


def sum_by_region(
    values: da.Array,
    aoa: da.Array | None,
    grid: Grid,
    shapes: np.ndarray,
    sizes: Sequence[ErrorSize],
    space: Space,
    progress: bool | None,
) -> dict[int, Sums]:
    """Sum north-up (..., row, column) `values` over each shape that meets the grid. Other chunks are not computed.

    `aoa` has the last axes of `values`, and `sizes` an entry for each plane.
    """
    import shapely

    sides = np.maximum(np.sqrt(shapely.area(shapes) / LUMPS), shapely.length(shapes) / LUMPS_ON_OUTLINE)
    sides, tree = np.ceil(sides).clip(1).astype(np.int64), shapely.STRtree(shapes)
    rows, columns = values.chunks[-2:]
    # Unoptimised, the two bands of a lazy map keep sharing the tasks that run the model.
    blocks = [
        band.rechunk((*[-1] * (band.ndim - 2), rows, columns)).to_delayed(optimize_graph=False).ravel()
        for band in ([values] if aoa is None else [values, aoa])
    ]
    shared, tasks = as_one_key((sizes, space), "errors"), []
    edges = chunk_edges(rows), chunk_edges(columns)
    for ((top, bottom), (left, right)), *own in zip(product(*edges), *blocks, strict=True):
        span, met = GridSlice(top, left, bottom - top, right - left), tree.query(shapely.box(left, top, right, bottom))
        pieces = {int(i): (piece, sides[i]) for i in met if not (piece := within(shapes[i], span)).is_empty}
        if pieces:
            tasks.append(dask.delayed(_Chunk(grid, span, pieces).sum)(shared, *own))
    with dask_progress_bar("Summing", progress):
        return merged_in_tree(_merge, tasks).compute() if tasks else {}


@dataclass(frozen=True, eq=False)
class _Chunk:
    """`pieces` holds, by region, its shape within `span` and the side of its squares."""

    grid: Grid
    span: GridSlice
    pieces: dict[int, tuple[Any, int]]

    def sum(
        self, shared: tuple[Sequence[ErrorSize], Space], values: np.ndarray, aoa: np.ndarray | None = None
    ) -> dict[int, Sums]:
        (sizes, space), span, grid = shared, self.span, self.grid
        assert space.crs is not None
        planes = values.reshape(len(sizes), -1)
        outside = np.full((1, planes.shape[1]), np.nan) if aoa is None else aoa.reshape(-1, planes.shape[1]) != 1
        areas, to_space, found = cell_areas(grid.part(*span)), transformer(grid.crs, space.crs), {}
        covered = covered_cells(np.array([shape for shape, _ in self.pieces.values()]), span)
        for (region, (_, side)), (cells, shares) in zip(self.pieces.items(), covered, strict=True):
            rows, columns = np.divmod(cells, span.columns)
            area, rows, columns = areas[rows, columns] * shares, rows + span.top, columns + span.left
            members, squares = pd.factorize(rows // side * grid.columns + columns // side)
            x, y = to_space.transform(*grid.centres(rows, columns))
            # A world map has cells that are nowhere on the globe.
            placed, by_plane, lumps = np.isfinite(x + y), [], []
            points = space.embed(np.where(placed, x, 0), np.where(placed, y, 0))
            for plane, size in enumerate(sizes):
                means = planes[plane, cells].astype(np.float64)
                mapped = np.isfinite(means) & placed
                beyond = (area * outside[plane % len(outside), cells]).sum(where=mapped)
                total, gaps = (area * means).sum(where=mapped), area.sum(where=placed & ~mapped)
                by_plane.append([area.sum(where=mapped), total, beyond, gaps])
                lumps.append(block_sums(members, len(squares), np.where(mapped, area * size(means), np.nan), points))
            found[region] = Sums(np.array(by_plane), squares, np.stack(lumps, axis=1))
        return found


def _merge(*parts: dict[int, Sums]) -> dict[int, Sums]:
    by_region, merged = defaultdict(list), {}
    for part in parts:
        for region, sums in part.items():
            by_region[region].append(sums)
    for region, own in by_region.items():
        members, squares = pd.factorize(np.concatenate([sums.squares for sums in own]))
        lumps = np.zeros((len(squares), *own[0].lumps.shape[1:]))
        np.add.at(lumps, members, np.concatenate([sums.lumps for sums in own]))
        merged[region] = Sums(np.sum([sums.by_plane for sums in own], axis=0), squares, lumps)
    return merged
