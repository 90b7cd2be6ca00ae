"""A regular, north-up grid, and where points fall on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from affine import Affine
from pyproj import CRS, Transformer
from pyproj.exceptions import ProjError

EARTH_RADIUS = 6_371_010.0
# In cells. A point this close to an edge is on it, whatever rounding its coordinates went through.
EDGE_TOLERANCE = 1e-6


def coordinate_tolerance(cell: float, magnitude: float) -> float:
    """How far apart two spellings of one coordinate may lie: float32 rounding, but well under half a cell."""
    return min(0.25 * cell, 0.01 * cell + float(np.finfo(np.float32).eps) * magnitude)


def metres_per_unit(crs: CRS) -> float:
    """The length of one coordinate unit; for degrees, along a meridian."""
    return crs.axis_info[0].unit_conversion_factor * (EARTH_RADIUS if crs.is_geographic else 1.0)


def transformer(source: CRS, target: CRS) -> Transformer:
    """Transforms (x, y) in that order, whatever order a CRS declares."""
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
    """A block of cells of a north-up grid. It may reach outside the grid."""

    top: int
    left: int
    rows: int
    columns: int

    @classmethod
    def around(cls, spans: Sequence["GridSlice"]) -> "GridSlice":
        top, left = min(span.top for span in spans), min(span.left for span in spans)
        bottom, right = max(s.top + s.rows for s in spans), max(s.left + s.columns for s in spans)
        return cls(top, left, bottom - top, right - left)

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.rows), slice(self.left, self.left + self.columns)

    def holds(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        down, across = rows - self.top, columns - self.left
        return (down >= 0) & (down < self.rows) & (across >= 0) & (across < self.columns)

    def overlap(self, other: "GridSlice") -> "GridSlice | None":
        top = max(self.top, other.top)
        left = max(self.left, other.left)
        rows = min(self.top + self.rows, other.top + other.rows) - top
        columns = min(self.left + self.columns, other.left + other.columns) - left
        return GridSlice(top, left, rows, columns) if rows > 0 and columns > 0 else None

    def moved(self, down: int, across: int) -> "GridSlice":
        return GridSlice(self.top + down, self.left + across, self.rows, self.columns)

    def grown(self, margin: int) -> "GridSlice":
        return GridSlice(self.top - margin, self.left - margin, self.rows + 2 * margin, self.columns + 2 * margin)

    def __str__(self) -> str:
        return f"rows {self.top}–{self.top + self.rows - 1}, columns {self.left}–{self.left + self.columns - 1}"


@dataclass(frozen=True)
class Resolution:
    """The size of a cell, in the units of its CRS."""

    width: float
    height: float
    unit: str

    def matches(self, other: "Resolution") -> bool:
        sides = [(self.width, other.width), (self.height, other.height)]
        return self.unit == other.unit and all(math.isclose(a, b, rel_tol=0.01) for a, b in sides)

    def __str__(self) -> str:
        return f"{self.width:g} × {self.height:g} {self.unit}"


@dataclass(frozen=True)
class Grid:
    """Row 0 is the northernmost and column 0 the westernmost."""

    west: float
    north: float
    cell_width: float
    cell_height: float
    rows: int
    columns: int
    crs: CRS

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        """West, south, east and north."""
        south = self.north - self.rows * self.cell_height
        return self.west, south, self.west + self.columns * self.cell_width, self.north

    @property
    def transform(self) -> Affine:
        return Affine(self.cell_width, 0.0, self.west, 0.0, -self.cell_height, self.north)

    @property
    def resolution(self) -> Resolution:
        # Formats spell units differently ("metre", "Meter", "m"), so the common ones go by their size.
        axis = self.crs.axis_info[0]
        unit = "degree" if self.crs.is_geographic else "m" if axis.unit_conversion_factor == 1 else None
        return Resolution(self.cell_width, self.cell_height, unit or axis.unit_name.lower())

    @property
    def wraps(self) -> bool:
        """Whether the columns go round the globe, so that the last one borders the first."""
        return self.crs.is_geographic and abs(self.columns * self.cell_width - 360) < self.cell_width / 4

    def part(self, row: int, column: int, rows: int, columns: int) -> "Grid":
        """The grid of `rows` × `columns` cells from (`row`, `column`), which may reach outside this one."""
        west, north = self.west + column * self.cell_width, self.north - row * self.cell_height
        return Grid(west, north, self.cell_width, self.cell_height, rows, columns, self.crs)

    def clip(self, span: GridSlice) -> GridSlice:
        """The part of `span` that has cells. On a grid that wraps, every column has."""
        top, bottom = max(span.top, 0), min(span.top + span.rows, self.rows)
        left, right = span.left, span.left + span.columns
        left, right = (left, right) if self.wraps else (max(left, 0), min(right, self.columns))
        return GridSlice(top, left, bottom - top, right - left)

    def has_crs_of(self, other: "Grid") -> bool:
        """Whether coordinates mean the same in both. File formats spell one CRS in many ways."""
        corners = np.array(self.centres(np.array([0, self.rows - 1]), np.array([0, self.columns - 1])))
        moved = np.array(transformer(self.crs, other.crs).transform(*corners))
        return bool(np.abs(moved - corners).max() <= 0.01 * min(self.cell_width, self.cell_height))

    def matches(self, other: "Grid") -> bool:
        """Whether both are one grid, up to rounding of the coordinates."""
        cells = [self.cell_width, self.cell_height] * 2
        magnitude = max(map(abs, self.bounds))
        return (
            self.shape == other.shape
            and all(
                abs(ours - theirs) <= coordinate_tolerance(cell, magnitude)
                for ours, theirs, cell in zip(self.bounds, other.bounds, cells, strict=True)
            )
            and self.has_crs_of(other)
        )

    def own_longitude(self, x: np.ndarray) -> np.ndarray:
        """Shift longitudes by whole turns into the range that this grid uses, such as 0–360."""
        if not self.crs.is_geographic:
            return x
        start = self.west - EDGE_TOLERANCE * self.cell_width
        with np.errstate(invalid="ignore"):
            shifted = x - 360 * np.floor((x - start) / 360)
        # Beyond a turn it is no longitude, and wrapping would move projected coordinates onto the grid.
        return np.where(np.abs(x) <= 360, shifted, x)

    def locate(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each point's row and column, and whether it is on the grid (if not, both are 0).

        A point on an edge belongs to the cell east or south of it. The outer boundary counts as inside.
        """
        down = (self.north - y) / self.cell_height
        across = (self.own_longitude(x) - self.west) / self.cell_width
        inside = _within(down, self.rows) & _within(across, self.columns)
        if self.wraps:
            inside = _within(down, self.rows) & (np.abs(x) <= 360)
        rows, columns = (
            np.floor(np.where(inside, position, 0) + EDGE_TOLERANCE).clip(0, size - 1).astype(np.int64)
            for position, size in [(down, self.rows), (across, self.columns)]
        )
        return rows, columns, inside

    def centres(self, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The x and y of cell centres."""
        return self.west + (columns + 0.5) * self.cell_width, self.north - (rows + 0.5) * self.cell_height

    def __str__(self) -> str:
        return (
            f"{self.rows} × {self.columns} cells of {self.resolution} from "
            f"({self.west:.10g}, {self.north:.10g}) in {self.crs.name}"
        )


def _within(position: np.ndarray, size: int) -> np.ndarray:
    return (position >= -EDGE_TOLERANCE) & (position <= size + EDGE_TOLERANCE)
