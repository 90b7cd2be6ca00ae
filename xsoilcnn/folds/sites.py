"""Where the rows are, and which of them must never be split."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from pyproj import CRS

from xsoilcnn.samples.dataset import Samples
from xsoilcnn.samples.groups import number_groups


@dataclass(frozen=True, eq=False)
class Sites:
    """Each row's place and site. A site is the rows linked by a profile id, a raster cell or a location."""

    x: np.ndarray
    y: np.ndarray
    site: np.ndarray
    crs: CRS

    @classmethod
    def of(cls, samples: Samples) -> "Sites":
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        links = [number_groups(samples.x, samples.y)]
        if samples.cells is not None:
            links.append(samples.cells)
        if samples.recipe.profile is not None:
            links.append(pd.factorize(samples.column(samples.recipe.profile))[0])
        rows = np.tile(np.arange(len(samples)), len(links))
        leaders = np.concatenate([first_of_group(link) for link in links])
        graph = coo_array((np.ones(len(rows), bool), (rows, leaders)), shape=(len(samples),) * 2)
        site = connected_components(graph, directed=False)[1].astype(np.int64)
        return cls(samples.x, samples.y, site, CRS.from_wkt(samples.recipe.crs))

    def near(self, rows: np.ndarray, others: np.ndarray, buffer: tuple[float, float]) -> np.ndarray:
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


def first_of_group(groups: np.ndarray) -> np.ndarray:
    """For each row, the position of the first row of its group."""
    _, first, members = np.unique(groups, return_index=True, return_inverse=True)
    return first[members]
