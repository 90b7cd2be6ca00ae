"""A regular, north-up grid, and where points fall on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from affine import Affine
from pyproj import CRS, Transformer
from pyproj.exceptions import ProjError

# In metres.
EARTH_RADIUS = 6_371_010.0
# In cells. A point this close to an edge is on it, whatever rounding its coordinates went through.
EDGE_TOLERANCE = 1e-6
# In degrees. Adding one of these to a longitude gives the same meridian in another range, such as 0–360.
LONGITUDE_SHIFTS = (0, -360, 360)


def cell_centres(transform: Affine, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the x and y of the centres of cells.

    The transform must not be rotated. So x depends only on `columns` and y only on `rows`, and the two need not have
    the same shape.

    Examples
    --------
    >>> cell_centres(Affine(10, 0, 500, 0, -10, 900), np.array([0]), np.array([0, 1]))
    (array([505., 515.]), array([895.]))
    """
    x = transform.c + (columns + 0.5) * transform.a
    y = transform.f + (rows + 0.5) * transform.e
    return x, y


def coordinate_tolerance(cell_size: float, magnitude: float) -> float:
    """Return how far apart two copies of a coordinate may lie: float32 rounding, but well under half a cell."""
    rounding = float(np.finfo(np.float32).eps) * magnitude
    return min(0.25 * cell_size, 0.01 * cell_size + rounding)


def metres_per_unit(crs: CRS) -> float:
    """Return the length of one coordinate unit. A degree is measured along a meridian."""
    # The factor converts lengths to metres, and angles to radians.
    factor = crs.axis_info[0].unit_conversion_factor
    return factor * EARTH_RADIUS if crs.is_geographic else factor


def transformer(source: CRS, target: CRS) -> Transformer:
    """Return a transformer that takes and gives (x, y) in that order, whatever order a CRS declares."""
    if source.equals(target, ignore_axis_order=True):
        return Transformer.from_pipeline("+proj=noop")
    try:
        return Transformer.from_crs(source, target, always_xy=True)
    except ProjError:
        raise ValueError(
            f"No transformation leads from the CRS {source.name!r} to {target.name!r}. "
            "If one is a local system, give all inputs that same CRS."
        ) from None


class GridSlice(NamedTuple):
    """A rectangle of cells of a north-up grid. It may reach outside the grid.

    Attributes
    ----------
    top, left
        Its first row and column.
    rows, columns
        How many rows and columns it has.
    """

    top: int
    left: int
    rows: int
    columns: int

    @classmethod
    def enclosing(cls, parts: Sequence["GridSlice"]) -> "GridSlice":
        """Return the smallest rectangle that holds all `parts`."""
        top = min(part.top for part in parts)
        left = min(part.left for part in parts)
        bottom = max(part.bottom for part in parts)
        right = max(part.right for part in parts)
        return cls(top, left, bottom - top, right - left)

    @property
    def bottom(self) -> int:
        """The row after the last."""
        return self.top + self.rows

    @property
    def right(self) -> int:
        """The column after the last."""
        return self.left + self.columns

    @property
    def slices(self) -> tuple[slice, slice]:
        """The slices of rows and of columns that cut it out of a north-up array."""
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def contains(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Mark the cells that lie in the rectangle."""
        return (rows >= self.top) & (rows < self.bottom) & (columns >= self.left) & (columns < self.right)

    def overlap(self, other: "GridSlice") -> "GridSlice | None":
        """Return the cells that both rectangles hold, or None if there are none."""
        top = max(self.top, other.top)
        left = max(self.left, other.left)
        n_rows = min(self.bottom, other.bottom) - top
        n_columns = min(self.right, other.right) - left
        if n_rows <= 0 or n_columns <= 0:
            return None
        return GridSlice(top, left, n_rows, n_columns)

    def moved(self, down: int, across: int) -> "GridSlice":
        """Return the rectangle moved by a number of rows and of columns."""
        return GridSlice(self.top + down, self.left + across, self.rows, self.columns)

    def grown(self, margin: int) -> "GridSlice":
        """Return the rectangle with `margin` more cells on each side. A negative margin shrinks it."""
        return GridSlice(self.top - margin, self.left - margin, self.rows + 2 * margin, self.columns + 2 * margin)

    def __str__(self) -> str:
        return f"rows {self.top}–{self.bottom - 1}, columns {self.left}–{self.right - 1}"


@dataclass(frozen=True)
class Resolution:
    """The size of a cell, in the units of its CRS."""

    width: float
    height: float
    unit: str

    def matches(self, other: "Resolution") -> bool:
        """Return whether both have the same unit, and sides that agree within 1%."""
        return (
            self.unit == other.unit
            and math.isclose(self.width, other.width, rel_tol=0.01)
            and math.isclose(self.height, other.height, rel_tol=0.01)
        )

    def __str__(self) -> str:
        return f"{self.width:g} × {self.height:g} {self.unit}"


@dataclass(frozen=True)
class Grid:
    """A regular grid whose row 0 is the northernmost, and whose column 0 is the westernmost.

    Attributes
    ----------
    west, north
        The outer corner of the first cell.
    cell_width, cell_height
        The sides of a cell in the units of `crs`. Both are positive.
    rows, columns
        How many rows and columns it has.
    """

    west: float
    north: float
    cell_width: float
    cell_height: float
    rows: int
    columns: int
    crs: CRS

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        return self.rows, self.columns

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        """The outer edges: west, south, east and north."""
        south = self.north - self.rows * self.cell_height
        east = self.west + self.columns * self.cell_width
        return self.west, south, east, self.north

    @property
    def transform(self) -> Affine:
        """The affine transform from (column, row) to (x, y)."""
        return Affine(self.cell_width, 0.0, self.west, 0.0, -self.cell_height, self.north)

    @property
    def resolution(self) -> Resolution:
        """The size of a cell, with its unit."""
        # Formats spell units differently ("metre", "Meter", "m"), so the common ones go by their size.
        axis = self.crs.axis_info[0]
        if self.crs.is_geographic:
            unit = "degree"
        elif axis.unit_conversion_factor == 1:
            unit = "m"
        else:
            unit = axis.unit_name.lower()
        return Resolution(self.cell_width, self.cell_height, unit)

    @property
    def wraps(self) -> bool:
        """Whether the columns go around the globe, so that the last one borders the first across a seam."""
        return self.crs.is_geographic and abs(self.columns * self.cell_width - 360) < self.cell_width / 4

    def subgrid(self, top: int, left: int, n_rows: int, n_columns: int) -> "Grid":
        """Return the grid of a rectangle of cells, which may reach outside this grid."""
        west = self.west + left * self.cell_width
        north = self.north - top * self.cell_height
        return Grid(west, north, self.cell_width, self.cell_height, n_rows, n_columns, self.crs)

    def clip(self, cells: GridSlice) -> GridSlice:
        """Return the part of `cells` that lies on the grid. On a grid that wraps, every column does."""
        top = max(cells.top, 0)
        bottom = min(cells.bottom, self.rows)
        if self.wraps:
            return GridSlice(top, cells.left, bottom - top, cells.columns)
        left = max(cells.left, 0)
        right = min(cells.right, self.columns)
        return GridSlice(top, left, bottom - top, right - left)

    def has_same_crs(self, other: "Grid") -> bool:
        """Return whether coordinates mean the same in both grids.

        File formats spell one CRS in many ways, so this tests whether transforming moves the corner cells.
        """
        end_rows = np.array([0, self.rows - 1])
        end_columns = np.array([0, self.columns - 1])
        corners = np.array(self.centres(end_rows, end_columns))
        transformed = np.array(transformer(self.crs, other.crs).transform(*corners))
        return bool(np.abs(transformed - corners).max() <= 0.01 * min(self.cell_width, self.cell_height))

    def matches(self, other: "Grid") -> bool:
        """Return whether both are the same grid, up to rounding of the coordinates."""
        if self.shape != other.shape:
            return False
        magnitude = max(abs(edge) for edge in self.bounds)
        x_tolerance = coordinate_tolerance(self.cell_width, magnitude)
        y_tolerance = coordinate_tolerance(self.cell_height, magnitude)
        differences = np.abs(np.subtract(self.bounds, other.bounds))
        has_same_bounds = bool((differences <= [x_tolerance, y_tolerance, x_tolerance, y_tolerance]).all())
        return has_same_bounds and self.has_same_crs(other)

    def wrap_longitude(self, x: np.ndarray) -> np.ndarray:
        """Shift longitudes by whole turns into the range that this grid uses, such as 0–360.

        On a projected grid, `x` is returned as it is.
        """
        if not self.crs.is_geographic:
            return x
        start = self.west - EDGE_TOLERANCE * self.cell_width
        with np.errstate(invalid="ignore"):
            shifted = x - 360 * np.floor((x - start) / 360)
        # Beyond a turn it is no longitude, and wrapping would move projected coordinates onto the grid.
        return np.where(np.abs(x) <= 360, shifted, x)

    def locate(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each point's row and column, and whether it is on the grid. If it is not, both are 0.

        A point on an edge belongs to the cell east or south of it. The outer boundary counts as inside.
        """
        row_positions = (self.north - y) / self.cell_height
        column_positions = (self.wrap_longitude(x) - self.west) / self.cell_width
        has_row = _is_on_axis(row_positions, self.rows)
        has_column = np.abs(x) <= 360 if self.wraps else _is_on_axis(column_positions, self.columns)
        is_inside = has_row & has_column
        rows = _cell_indices(np.where(is_inside, row_positions, 0), self.rows)
        columns = _cell_indices(np.where(is_inside, column_positions, 0), self.columns)
        return rows, columns, is_inside

    def centres(self, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the x of the centres of `columns`, and the y of the centres of `rows`."""
        return cell_centres(self.transform, rows, columns)

    def __str__(self) -> str:
        return (
            f"{self.rows} × {self.columns} cells of {self.resolution} from "
            f"({self.west:.10g}, {self.north:.10g}) in {self.crs.name}"
        )


def _is_on_axis(positions: np.ndarray, n_cells: int) -> np.ndarray:
    """Mark the positions, in fractions of cells, that lie on an axis of `n_cells` or on one of its ends."""
    return (positions >= -EDGE_TOLERANCE) & (positions <= n_cells + EDGE_TOLERANCE)


def _cell_indices(positions: np.ndarray, n_cells: int) -> np.ndarray:
    """Return the cell that holds each position. The far end of the axis belongs to the last cell."""
    return np.floor(positions + EDGE_TOLERANCE).clip(0, n_cells - 1).astype(np.int64)
