"""The search for folds whose nearest-neighbour distances match those of the map."""

import heapq
import math

import numpy as np

from xsoilcnn._core.groups import split_groups_evenly
from xsoilcnn.folds.domain import Embedding
from xsoilcnn.folds.sites import Sites
from xsoilcnn.folds.ward import ward_cuts

# Each site's nearest neighbours are listed once. Most sites have one of them in another fold, which saves a search.
N_LISTED_NEIGHBOURS = 16
# kNNDM takes the best of this many random splits, or of up to this many numbers of clusters.
N_RANDOM_SPLITS = 10
N_CLUSTER_COUNTS = 100
# The significance level of the test for clustered sites.
CLUSTERING_ALPHA = 0.05


def wasserstein(first: np.ndarray, second: np.ndarray) -> float:
    """Return W, the area between the empirical distribution functions of two sets of values."""
    steps, difference = _ecdf_difference(first, second)
    return float(np.abs(difference[:-1]) @ np.diff(steps))


def _ecdf_difference(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return all values in order and, at each, the first distribution function minus the second."""
    first = np.sort(first)
    second = np.sort(second)
    steps = np.sort(np.concatenate([first, second]))
    first_ecdf = np.searchsorted(first, steps, side="right") / len(first)
    second_ecdf = np.searchsorted(second, steps, side="right") / len(second)
    return steps, first_ecdf - second_ecdf


def is_clustered(nearest_distances: np.ndarray, map_distances: np.ndarray) -> bool:
    """Test whether sites are nearer each other than the map is to them, by one-sided Kolmogorov–Smirnov."""
    _, difference = _ecdf_difference(nearest_distances, map_distances)
    statistic = max(0.0, difference.max())
    n_sites = len(nearest_distances)
    n_map_points = len(map_distances)
    p_value = math.exp(-2 * statistic**2 * n_sites * n_map_points / (n_sites + n_map_points))
    return p_value < CLUSTERING_ALPHA


class DistanceMatcher:
    """Splits the sites of some `rows` so that the distances between folds resemble the map's distances to them.

    Each site stands at its first row.

    Attributes
    ----------
    site_of_row : ndarray of shape (n_rows,)
        The site of each of `rows`, renumbered from 0. All results use these numbers.
    site_sizes : ndarray of shape (n_sites,)
        The number of rows in each site.
    """

    def __init__(self, embedding: Embedding, sites: Sites, rows: np.ndarray) -> None:
        from scipy.spatial import KDTree

        _, first_of_site, self.site_of_row, self.site_sizes = np.unique(
            sites.site[rows], return_index=True, return_inverse=True, return_counts=True
        )
        self.n_sites = len(self.site_sizes)
        self._embedding = embedding
        self._site_rows = rows[first_of_site]
        self._points = embedding.samples[self._site_rows]
        self._map_distances = embedding.nearest_distance(embedding.domain, self._site_rows)

        # The first neighbour of each site is the site itself.
        ranks = np.arange(1, min(N_LISTED_NEIGHBOURS, self.n_sites) + 1)
        straight_distances, self._neighbours = KDTree(self._points).query(self._points, ranks)
        self._neighbour_distances = embedding.space.to_ground_distance(straight_distances)

    def mismatch(self, fold_of_site: np.ndarray) -> float:
        """Return W between the sites' distances to other folds, and the map's distances to the sites."""
        in_other_fold = fold_of_site[self._neighbours] != fold_of_site[:, None]
        first_in_other_fold = in_other_fold.argmax(axis=1)
        distances = self._neighbour_distances[np.arange(self.n_sites), first_in_other_fold]

        # A site whose listed neighbours are all in its own fold needs a search.
        needs_search = ~in_other_fold.any(axis=1)
        for fold in np.unique(fold_of_site[needs_search]):
            searched = needs_search & (fold_of_site == fold)
            rows_in_other_folds = self._site_rows[fold_of_site != fold]
            distances[searched] = self._embedding.nearest_distance(self._points[searched], rows_in_other_folds)
        return wasserstein(distances, self._map_distances)

    def knndm_folds(self, k: int, max_share: float, rng: np.random.Generator) -> tuple[np.ndarray, str]:
        """Return each site's fold by kNNDM (Linnenbrink et al. 2024), and words for what the folds are made of.

        No fold of clusters holds more than `max_share` of the rows.
        """
        if not is_clustered(self._neighbour_distances[:, 1], self._map_distances):
            return self._best_random_folds(k, rng), "random sites"
        fold_of_site, n_clusters = self._best_cluster_folds(k, max_share)
        return fold_of_site, f"{n_clusters} clusters"

    def _best_random_folds(self, k: int, rng: np.random.Generator) -> np.ndarray:
        # `split_groups_evenly` balances rows, so each site is repeated once per row, and its fold is read at the last.
        repeated_sites = np.repeat(range(self.n_sites), self.site_sizes)
        last_repeats = self.site_sizes.cumsum() - 1
        splits = [split_groups_evenly(repeated_sites, k, rng)[last_repeats] for _ in range(N_RANDOM_SPLITS)]
        return min(splits, key=self.mismatch)

    def _best_cluster_folds(self, k: int, max_share: float) -> tuple[np.ndarray, int]:
        """Try many numbers of Ward clusters. Return each site's fold in the best split, and its number of clusters."""
        positions = first_principal_component(self._embedding.coordinates[self._site_rows])
        spaced_counts = np.geomspace(k, max(k, self.n_sites - 2), N_CLUSTER_COUNTS).round().astype(int)
        cluster_counts = np.unique(spaced_counts)[::-1].tolist()

        best = None
        best_mismatch = math.inf
        for n_clusters, cluster_of_site in zip(cluster_counts, ward_cuts(self._points, cluster_counts), strict=True):
            cluster_sizes = np.bincount(cluster_of_site, self.site_sizes)
            cluster_positions = np.bincount(cluster_of_site, positions) / np.bincount(cluster_of_site)
            fold_of_cluster = assign_clusters_to_folds(cluster_sizes, cluster_positions, k)
            if np.bincount(fold_of_cluster, cluster_sizes).max() > max_share * cluster_sizes.sum():
                continue
            fold_of_site = fold_of_cluster[cluster_of_site]
            mismatch = self.mismatch(fold_of_site)
            if best is None or mismatch <= best_mismatch:
                best = (fold_of_site, n_clusters)
                best_mismatch = mismatch
        if best is None:
            raise ValueError(f"No split into {k} folds keeps each under maxp={max_share} of the rows. Raise maxp.")
        return best

    def nndm_training_sites(self, max_radius: float, min_train: float) -> tuple[list[np.ndarray], float]:
        """Return, for each site left out, a mask of the sites that train by NNDM (Milà et al. 2022); and W.

        No neighbour beyond `max_radius` is withheld, and none from a fold that is down to `min_train` of the sites.
        """
        from scipy.spatial.distance import cdist

        distances = self._embedding.space.to_ground_distance(cdist(self._points, self._points))
        np.fill_diagonal(distances, np.inf)
        sorted_distances = np.sort(distances, axis=1)
        map_distances = np.sort(self._map_distances)
        n_withheld = _count_withheld_neighbours(sorted_distances, map_distances, max_radius, min_train)

        nearest_training = sorted_distances[range(self.n_sites), n_withheld]
        training_masks = [
            np.isfinite(to_others) & (to_others >= nearest)
            for to_others, nearest in zip(distances, nearest_training, strict=True)
        ]
        return training_masks, wasserstein(nearest_training, map_distances)


def first_principal_component(coordinates: np.ndarray) -> np.ndarray:
    """Return each point's position along the direction in which the points spread most."""
    centred = coordinates - coordinates.mean(axis=0)
    _, eigenvectors = np.linalg.eigh(centred.T @ centred)
    return centred @ eigenvectors[:, -1]


def assign_clusters_to_folds(sizes: np.ndarray, positions: np.ndarray, k: int) -> np.ndarray:
    """Give each cluster that could fill a fold its own, and the others the remaining folds in turn, by position.

    Starting from the other end would give the same folds under other numbers, so the positions' sign is free.
    """
    order = np.argsort(positions, kind="stable")
    is_large = sizes[order] >= sizes.sum() / k
    large = order[is_large]
    small = order[~is_large]
    n_shared_folds = max(1, k - len(large))
    fold_of_cluster = np.empty(len(sizes), np.int64)
    fold_of_cluster[large] = np.arange(len(large))
    fold_of_cluster[small] = len(large) + np.arange(len(small)) % n_shared_folds
    return fold_of_cluster


def _count_withheld_neighbours(
    sorted_distances: np.ndarray, map_distances: np.ndarray, max_radius: float, min_train: float
) -> list[int]:
    """Return how many of its nearest neighbours each site's fold withholds.

    The radius grows from the shortest distance. While a larger share of the sites than of the map has a training
    site within it, a site at that radius loses its nearest neighbours. Otherwise the site is settled for good.

    Parameters
    ----------
    sorted_distances : ndarray of shape (n_sites, n_sites)
        Each site's distances to the others in rising order, followed by infinity.
    map_distances : ndarray of shape (n_map_points,)
        The map's distances to the nearest site, in rising order.
    """
    n_sites = len(sorted_distances)
    n_withheld = [0] * n_sites
    n_settled = 0
    # A heap of (distance to the nearest training site, site).
    queue = sorted(zip(sorted_distances[:, 0].tolist(), range(n_sites), strict=True))
    while queue and queue[0][0] <= max_radius:
        radius = queue[0][0]
        tied_sites = []
        while queue and queue[0][0] == radius:
            tied_sites.append(heapq.heappop(queue)[1])
        map_share = map_distances.searchsorted(radius, "right") / len(map_distances)

        for position, site in enumerate(tied_sites):
            n_waiting = len(tied_sites) - position
            n_within_radius = int(sorted_distances[site].searchsorted(radius, "right"))
            share_without_site = (n_settled + n_waiting - 1) / n_sites
            training_share = (n_sites - 1 - n_withheld[site]) / n_sites
            can_withhold = training_share > min_train and n_within_radius < n_sites - 1
            if share_without_site < map_share or not can_withhold:
                n_settled += n_waiting
                break
            n_withheld[site] = n_within_radius
            heapq.heappush(queue, (sorted_distances[site, n_within_radius], site))
    return n_withheld
