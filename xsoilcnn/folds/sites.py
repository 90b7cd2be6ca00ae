"""Where the rows are, and which of them must never be split between roles."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from pyproj import CRS

from xsoilcnn._core.groups import number_groups
from xsoilcnn.samples.dataset import Samples

# Distances along x and y, in the units of the CRS.
Buffer = tuple[float, float]
NO_BUFFER: Buffer = (0, 0)


@dataclass(frozen=True, eq=False)
class Sites:
    """Each row's location, and the groups that tie it to other rows.

    `place`, `inputs` and `site` each hold one group number per row.

    Attributes
    ----------
    place
        Equal for rows in one raster cell or, for a table, at one location.
    inputs
        Equal for rows that show a model the same predictors: one place, on one date if predictors vary in time.
    site
        Equal for rows that stay on one side of every split: those linked by `inputs` or by a profile id.
    cells
        Each row's raster row and column, of shape (n_rows, 2). None if the samples came from a table.
    windows
        The widths of the samples' patches, in cells.
    """

    x: np.ndarray
    y: np.ndarray
    crs: CRS
    place: np.ndarray
    inputs: np.ndarray
    site: np.ndarray
    cells: np.ndarray | None
    windows: tuple[int, ...]

    @classmethod
    def from_samples(cls, samples: Samples) -> "Sites":
        """Find the places and sites of `samples`."""
        cells = samples.cells
        dates = samples.date_codes
        place = number_groups(samples.x, samples.y) if cells is None else number_groups(*cells.T)
        inputs = place if dates is None else number_groups(place, dates)
        if dates is not None and cells is None:
            # A table's date may be only a remark, on which no predictor depends.
            same_predictors = number_groups(place, *samples.centres.T)
            inputs = merge_groupings([inputs, same_predictors])

        groupings = [inputs]
        if samples.recipe.profile is not None:
            groupings.append(pd.factorize(samples.column(samples.recipe.profile))[0])
        site = merge_groupings(groupings)
        crs = CRS.from_wkt(samples.recipe.crs)
        return cls(samples.x, samples.y, crs, place, inputs, site, cells, samples.recipe.windows)

    def __len__(self) -> int:
        """Return the number of rows."""
        return len(self.x)

    def merge_dates(self) -> "Sites":
        """Return a copy in which all dates of a place are one site, as a spatial design needs."""
        return replace(self, site=merge_groupings([self.site, self.place]))

    def is_near(self, rows: np.ndarray, others: np.ndarray, buffer: Buffer = NO_BUFFER) -> np.ndarray:
        """Mark the `rows` that share a site with one of `others`, or lie within `buffer` of one in both x and y."""
        shares_site = np.isin(self.site[rows], self.site[others])
        buffer_x, buffer_y = buffer
        if buffer_x == 0 or not len(others):
            return shares_site

        from scipy.spatial import KDTree

        x = self.x
        period = None
        if self.crs.is_geographic:
            # Longitudes wrap around, so that the buffer reaches across the antimeridian.
            x = np.mod(x - x.min(), 360)
            period = (360 / buffer_x, 0)
        in_buffer_widths = np.column_stack([x / buffer_x, self.y / buffer_y])
        tree = KDTree(in_buffer_widths[others], boxsize=period)
        distances, _ = tree.query(in_buffer_widths[rows], p=np.inf, distance_upper_bound=1 + 1e-9)
        return shares_site | np.isfinite(distances)

    def drop_near(self, rows: np.ndarray, others: np.ndarray, buffer: Buffer = NO_BUFFER) -> np.ndarray:
        """Return the `rows` that are not near `others`, as `is_near` defines it."""
        return rows[~self.is_near(rows, others, buffer)]


def merge_groupings(groupings: Sequence[np.ndarray]) -> np.ndarray:
    """Number the sets of rows that any of `groupings` connects, in order of appearance.

    >>> merge_groupings([np.array([0, 0, 1, 2]), np.array([0, 1, 1, 2])])
    array([0, 0, 0, 1])
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    # In each grouping, an edge leads from every row to the first row of its group.
    n_rows = len(groupings[0])
    rows = np.tile(np.arange(n_rows), len(groupings))
    first_rows = np.concatenate([first_row_of_group(groups) for groups in groupings])
    graph = coo_array((np.ones(len(rows), bool), (rows, first_rows)), shape=(n_rows, n_rows))
    _, components = connected_components(graph, directed=False)
    return components.astype(np.int64)


def first_row_of_group(groups: np.ndarray) -> np.ndarray:
    """Return, for each row, the position of the first row of its group."""
    _, first_rows, group_of_row = np.unique(groups, return_index=True, return_inverse=True)
    return first_rows[group_of_row]


def read_labels(samples: Samples, name: str) -> np.ndarray:
    """Return each sample's value in a column of the points or, failing that, in a predictor's centre cell."""
    predictors = [predictor for predictor in samples.predictors if predictor.name == name]
    if not predictors or name in samples.columns:
        return samples.column(name)
    labels = samples.patches(predictors, 1).ravel()
    if (labels % 1).any():
        raise ValueError(f"The predictor {name!r} holds measurements, and no labels. Name a layer of class codes.")
    return labels


def groups_from_labels(samples: Samples, labels: Any, argument: str) -> np.ndarray:
    """Number each sample's label, in sorted order.

    `labels` names a column or a predictor, or holds one label per sample. `argument` is its name in error messages.
    """
    values = pd.Series(read_labels(samples, labels) if isinstance(labels, str) else np.asarray(labels))
    if len(values) != len(samples):
        raise ValueError(
            f"{argument} has {len(values)} labels for {len(samples)} samples. Points may have been dropped: "
            "put the labels in a column of the points, and give its name."
        )
    is_unlabelled = values.isna() | (values == "")
    if is_unlabelled.any():
        raise ValueError(
            f"{is_unlabelled.sum()} samples have no label in {argument}, the first being "
            f"{samples.ids[is_unlabelled.argmax()]}. Label them or leave them out."
        )
    return pd.factorize(values, sort=True)[0]
