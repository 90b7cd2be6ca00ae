"""Where the rows are, and which of them must never be split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from pyproj import CRS

from xsoilcnn._core.groups import number_groups
from xsoilcnn.samples.dataset import Samples

Buffer = tuple[float, float]


@dataclass(frozen=True, eq=False)
class Sites:
    """Each row's place, and its links to other rows.

    Attributes
    ----------
    place
        Numbers the raster cells or, for a table, the locations.
    inputs
        Numbers the rows that show a model the same thing: a place, on one date if predictors vary in time.
    site
        Numbers the rows that stay on one side of every split: those linked by `inputs` or by a profile id.
    cells
        Each row's raster row and column, unless the samples came from a table.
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
    def of(cls, samples: Samples) -> "Sites":
        cells, dates, profile = samples.cells, samples.dates, samples.recipe.profile
        place = number_groups(samples.x, samples.y) if cells is None else number_groups(*cells.T)
        inputs = place if dates is None else number_groups(place, dates)
        if dates is not None and cells is None:
            # A table's date may be only a remark, on which no predictor depends.
            inputs = link([inputs, number_groups(place, *samples.centres.T)])
        site = link([inputs] if profile is None else [inputs, pd.factorize(samples.column(profile))[0]])
        crs = CRS.from_wkt(samples.recipe.crs)
        return cls(samples.x, samples.y, crs, place, inputs, site, cells, samples.recipe.windows)

    def __len__(self) -> int:
        return len(self.x)

    def across_dates(self) -> "Sites":
        """With all dates of a place in one site, as a spatial design needs."""
        return replace(self, site=link([self.site, self.place]))

    def near(self, rows: np.ndarray, others: np.ndarray, buffer: Buffer = (0, 0)) -> np.ndarray:
        """Mark the `rows` that share a site with one of `others`, or lie within `buffer` of it in x and y."""
        near = np.isin(self.site[rows], self.site[others])
        if buffer[0] > 0 and len(others):
            from scipy.spatial import KDTree

            x = np.mod(self.x - self.x.min(), 360) if self.crs.is_geographic else self.x
            scaled = np.column_stack([x / buffer[0], self.y / buffer[1]])
            period = (360 / buffer[0], 0) if self.crs.is_geographic else None
            tree = KDTree(scaled[others], boxsize=period)
            near |= np.isfinite(tree.query(scaled[rows], p=np.inf, distance_upper_bound=1 + 1e-9)[0])
        return near


def link(groupings: Sequence[np.ndarray]) -> np.ndarray:
    """Number the sets of rows that any of `groupings` connects, in order of appearance."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    n = len(groupings[0])
    rows, leaders = np.tile(np.arange(n), len(groupings)), np.concatenate(list(map(first_of_group, groupings)))
    graph = coo_array((np.ones(len(rows), bool), (rows, leaders)), shape=(n, n))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def first_of_group(groups: np.ndarray) -> np.ndarray:
    """For each row, the position of the first row of its group."""
    _, first, members = np.unique(groups, return_index=True, return_inverse=True)
    return first[members]


def labels_of(samples: Samples, name: str) -> np.ndarray:
    """Each sample's value in a column of the points or, failing that, in a predictor's centre cell."""
    named = [predictor for predictor in samples.predictors if predictor.name == name]
    if not named or name in samples.columns:
        return samples.column(name)
    labels = samples.patches(named, 1).ravel()
    if (labels % 1).any():
        raise ValueError(f"The predictor {name!r} holds measurements, and no labels. Name a layer of class codes.")
    return labels


def label_groups(samples: Samples, labels: Any, argument: str) -> np.ndarray:
    """Number the labels in a column or a predictor, or those given one per sample, in sorted order."""
    values = pd.Series(labels_of(samples, labels) if isinstance(labels, str) else np.asarray(labels))
    if len(values) != len(samples):
        raise ValueError(
            f"{argument} has {len(values)} labels for {len(samples)} samples. Points may have been dropped: "
            "put the labels in a column of the points, and give its name."
        )
    unlabelled = values.isna() | (values == "")
    if unlabelled.any():
        raise ValueError(
            f"{unlabelled.sum()} samples have no label in {argument}, the first being "
            f"{samples.ids[unlabelled.argmax()]}. Label them or leave them out."
        )
    return pd.factorize(values, sort=True)[0]
