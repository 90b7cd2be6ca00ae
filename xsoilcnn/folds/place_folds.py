"""Folds of places that lie as far from each other as the map lies from the samples, for surveys of any size.

kNNDM cuts the whole survey into clusters of one size, so all its held-out rows are about equally far from training.
A map has both near and far cells. So here each region of the survey follows the split that brings the distances of
the whole closest to the map's: some regions are held out entire, and others site by site.
"""

from dataclasses import dataclass

import numpy as np

from xsoilcnn._core.compute import kernel
from xsoilcnn._core.groups import number_groups
from xsoilcnn.folds.matching import assign_clusters_to_folds, first_principal_component, is_clustered
from xsoilcnn.folds.ward import ward_cuts

# Ward's time grows with the square of the sites, so it clusters at most this many. The others join the nearest.
MAX_WARD_SITES = 2000
N_CLUSTER_COUNTS = 20
N_REGIONS = 24
N_SWEEPS = 2
# Distances are measured from at most this many rows, each to this many neighbours at each scale.
N_PROBES = 1000
N_LISTED_NEIGHBOURS = 128
N_QUANTILES = 500
# A fold holds at most this share of each target's rows, and at least this part of an even share of all rows.
MAX_FOLD_SHARE = 0.4
MIN_PART_OF_EVEN_SHARE = 0.4


@dataclass(frozen=True, eq=False)
class PlaceFolds:
    """Each row's fold, with the straight distances from held-out rows to training and from the map to the rows."""

    fold_of_row: np.ndarray
    held_out_distances: np.ndarray
    map_distances: np.ndarray

    @property
    def k(self) -> int:
        """The number of folds."""
        return int(self.fold_of_row.max()) + 1

    def mismatch(self, distances: np.ndarray) -> float:
        """Return the `distance_mismatch` between any `distances` and the map's."""
        return distance_mismatch(
            even_quantiles(distances, N_QUANTILES), even_quantiles(self.map_distances, N_QUANTILES)
        )


def match_places(
    points: np.ndarray,
    site: np.ndarray,
    is_measured: np.ndarray,
    map_points: np.ndarray,
    block_folds: np.ndarray,
    rng: np.random.Generator,
) -> PlaceFolds:
    """Share whole sites among folds whose distances resemble the map's. Each site stands at its first row.

    Parameters
    ----------
    points, map_points : ndarray of shape (n_rows, n_axes) and (n_cells, n_axes)
        The rows and the map's cells, in one Euclidean space.
    site : ndarray of shape (n_rows,)
        Each row's site.
    is_measured : ndarray of shape (n_rows, n_targets)
        Which targets each row has.
    block_folds : ndarray of shape (n_rows,)
        Each row's fold among spatial blocks. The result has as many folds, and is never more lopsided.
    """
    from scipy.spatial import KDTree

    _, first_rows, site_of_row = np.unique(site, return_index=True, return_inverse=True)
    places = points[first_rows]
    k = int(block_folds.max()) + 1
    map_distances, _ = KDTree(places, balanced_tree=False).query(map_points)
    probe_rows = rng.choice(len(site), min(N_PROBES, len(site)), replace=False)
    probes = _Probes(places, site_of_row[probe_rows])
    # The first column counts all of a site's rows, and the others those of each target.
    counts = np.column_stack([np.bincount(site_of_row, column) for column in [np.ones(len(site)), *is_measured.T]])

    splits = [_spread_folds(places, k, rng), block_folds[first_rows]]
    regions = np.zeros(len(places), np.int64)
    search = _Search(splits[:1], regions, counts, k, probes, map_distances)
    moves = np.ones((1, 1), bool)
    if is_clustered(probes.nearest_distances, map_distances) or search.excess(regions[:1]) > 0:
        regions, moves, cluster_splits = _cluster_splits(places, counts[:, 0], k, rng)
        whole_regions = [np.full(len(places), fold) for fold in range(k)]
        search = _Search(splits + cluster_splits + whole_regions, regions, counts, k, probes, map_distances)
    choice = search.best_choice(moves)
    fold_of_row = search.fold_of_site(choice)[site_of_row].astype(np.int64)
    return PlaceFolds(fold_of_row, search.distances(choice), map_distances)


def distance_mismatch(distances: np.ndarray, map_quantiles: np.ndarray) -> float:
    """Return W between the square roots of `distances` and of as many quantiles of the map's distances.

    A map's error rises steeply near the profiles and then levels off, as the square root does.
    """
    return float(np.abs(np.sqrt(np.sort(distances)) - np.sqrt(map_quantiles)).mean())


def even_quantiles(values: np.ndarray, n_quantiles: int) -> np.ndarray:
    """Return `n_quantiles` of `values` in rising order, each of which stands for an equal share."""
    positions = (np.arange(n_quantiles) + 0.5) * len(values) / n_quantiles
    return np.sort(values)[positions.astype(int)]


class _Probes:
    """Some `sites`, each with its `neighbours` and their `distances` in rising order.

    The near neighbours are all listed, and farther ones ever more thinly. So the distance to another fold is found,
    to within a fraction of itself, in a time that does not grow with the survey.
    """

    def __init__(self, places: np.ndarray, sites: np.ndarray) -> None:
        self.sites = sites
        listed = np.arange(len(places))
        lists = [self._list_neighbours(places, listed)]
        # The first neighbour of each site is the site itself.
        self.nearest_distances = lists[0][0][:, 1]

        # Ever larger squares keep one site each, which spares the lone sites that a random thinning would lose.
        side = float(np.median(self.nearest_distances)) or 1.0
        while len(listed) > N_LISTED_NEIGHBOURS:
            side *= 2
            squares = number_groups(*np.floor(places[listed] / side).T)
            _, first_in_square = np.unique(squares, return_index=True)
            if len(first_in_square) <= 0.7 * len(listed):
                listed = listed[first_in_square]
                lists.append(self._list_neighbours(places, listed))

        # A thin list adds nothing within the reach of the list before it, so those entries go last.
        reaches = [distances[:, -1:].copy() for distances, _ in lists]
        for (distances, _), reach in zip(lists[1:], reaches, strict=False):
            np.copyto(distances, reaches[-1], where=distances < reach)
        distances = np.hstack([distances for distances, _ in lists])
        neighbours = np.hstack([neighbours for _, neighbours in lists])
        order = np.argsort(distances, axis=1, kind="stable")
        self.distances = np.take_along_axis(distances, order, axis=1)
        self.neighbours = np.take_along_axis(neighbours, order, axis=1).astype(np.int32)

    def _list_neighbours(self, places: np.ndarray, listed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        from scipy.spatial import KDTree

        ranks = np.arange(1, min(N_LISTED_NEIGHBOURS, len(listed)) + 1)
        distances, positions = KDTree(places[listed], balanced_tree=False).query(places[self.sites], ranks)
        return distances, listed[positions]


class _Search:
    """Chooses, for each region, which of several splits of the sites into folds it follows.

    A `choice` holds the position of a split for each region.
    """

    def __init__(
        self,
        splits: list[np.ndarray],
        regions: np.ndarray,
        counts: np.ndarray,
        k: int,
        probes: _Probes,
        map_distances: np.ndarray,
    ) -> None:
        self._splits = np.array(splits, np.int16)
        self._regions = regions
        self._n_regions = regions.max() + 1
        self._probes = probes
        self._map_quantiles = even_quantiles(map_distances, len(probes.sites))

        shares = counts / np.maximum(1, counts.sum(axis=0))
        self._min_share = MIN_PART_OF_EVEN_SHARE / k
        self._max_shares = np.maximum(max(MAX_FOLD_SHARE, 1.4 / k), shares.max(axis=0))
        self._shares = np.empty((len(splits), self._n_regions, k, counts.shape[1]))
        for position, split in enumerate(splits):
            for column, share in enumerate(shares.T):
                sums = np.bincount(regions * k + split, share, self._n_regions * k)
                self._shares[position, :, :, column] = sums.reshape(-1, k)

    def best_choice(self, moves: np.ndarray) -> np.ndarray:
        """Start from the best single split, and give the regions of each of the `moves` another while that helps."""
        n_splits = len(self._splits)
        best = min((np.full(self._n_regions, split) for split in range(n_splits)), key=self._cost)
        best_cost = self._cost(best)
        for is_moved in np.tile(moves, (N_SWEEPS, 1)):
            for split in range(n_splits):
                choice = np.where(is_moved, split, best)
                # The shares are far quicker to check than the distances.
                if self.excess(choice) > best_cost[0]:
                    continue
                cost = self._cost(choice)
                if cost < best_cost:
                    best = choice
                    best_cost = cost
        return best

    def _cost(self, choice: np.ndarray) -> tuple[float, float]:
        return self.excess(choice), distance_mismatch(self.distances(choice), self._map_quantiles)

    def excess(self, choice: np.ndarray) -> float:
        """Return how far the folds' shares of the rows pass their limits."""
        shares = self._shares[choice, np.arange(self._n_regions)].sum(axis=0)
        if shares[:, 0].min() == 0:
            return np.inf
        # A fold that holds all of a target cannot be trained, which outweighs any lopsidedness.
        untrainable = shares.size * np.count_nonzero(shares > 1 - 1e-9)
        too_much = np.maximum(0, shares - self._max_shares).sum()
        too_little = np.maximum(0, self._min_share - shares[:, 0]).sum()
        return round(float(untrainable + too_much + too_little), 9)

    def distances(self, choice: np.ndarray) -> np.ndarray:
        """Return each probe's distance to the nearest site of another fold."""
        probes = self._probes
        return _distances_to_other_folds(probes.sites, probes.neighbours, probes.distances, self.fold_of_site(choice))

    def fold_of_site(self, choice: np.ndarray) -> np.ndarray:
        """Return each site's fold."""
        return _follow_splits(self._splits, self._regions, choice)


@kernel
def _follow_splits(splits: np.ndarray, regions: np.ndarray, choice: np.ndarray) -> np.ndarray:
    fold_of_site = np.empty(len(regions), splits.dtype)
    for site, region in enumerate(regions):
        fold_of_site[site] = splits[choice[region], site]
    return fold_of_site


@kernel
def _distances_to_other_folds(
    sites: np.ndarray, neighbours: np.ndarray, distances: np.ndarray, fold_of_site: np.ndarray
) -> np.ndarray:
    result = distances[:, -1].copy()
    for probe, site in enumerate(sites):
        for rank, neighbour in enumerate(neighbours[probe]):
            if fold_of_site[neighbour] != fold_of_site[site]:
                result[probe] = distances[probe, rank]
                break
    return result


def _spread_folds(places: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """Give near neighbours different folds.

    Random folds take a share of every site's neighbours away, so they overstate the error of a map that has them all.
    """
    from scipy.spatial import KDTree

    ranks = np.arange(2, min(2 * k, len(places)) + 1)
    _, neighbours = KDTree(places, balanced_tree=False).query(places, ranks)
    return _deal_apart(neighbours, rng.permutation(len(places)), k)


@kernel
def _deal_apart(neighbours: np.ndarray, order: np.ndarray, k: int) -> np.ndarray:
    """Move each site in turn to the fold that has the fewest of its near neighbours, and then the fewest sites."""
    fold_of_site = np.full(len(order), -1)
    sizes = np.zeros(k)
    for _ in range(N_SWEEPS):
        for site in order:
            if fold_of_site[site] >= 0:
                sizes[fold_of_site[site]] -= 1
            crowding = sizes * k / len(order)
            for rank, neighbour in enumerate(neighbours[site]):
                if fold_of_site[neighbour] >= 0:
                    crowding[fold_of_site[neighbour]] += 4 / (rank + 1)
            fold_of_site[site] = crowding.argmin()
            sizes[fold_of_site[site]] += 1
    return fold_of_site


def _cluster_splits(
    places: np.ndarray, sizes: np.ndarray, k: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Cluster the sites at many sizes. `sizes` counts each site's rows.

    Returns
    -------
    regions : ndarray of shape (n_sites,)
        Each site's region.
    moves : ndarray of shape (n_moves, n_regions)
        Masks of the regions that make up a cluster, with the largest first and single regions last.
    splits : list of ndarray of shape (n_sites,)
        Each site's fold by kNNDM, for each size of cluster.
    """
    from scipy.spatial import KDTree

    shuffled = places[rng.permutation(len(places))]

    def nearest_of_first(n_sites: int) -> np.ndarray:
        return KDTree(shuffled[:n_sites], balanced_tree=False).query(places)[1]

    n_ward_sites = min(MAX_WARD_SITES, len(places))
    n_regions = min(N_REGIONS, n_ward_sites)
    spaced_counts = np.geomspace(k, max(k, n_ward_sites // 2), N_CLUSTER_COUNTS).round().astype(int)
    cluster_counts = sorted({n_regions, *range(2, k), *spaced_counts.tolist()}, reverse=True)
    ward_site = nearest_of_first(n_ward_sites)
    clusterings = [clusters[ward_site] for clusters in ward_cuts(shuffled[:n_ward_sites], cluster_counts)]
    regions = clusterings[cluster_counts.index(n_regions)]
    moves = _regions_by_cluster(regions, clusterings[cluster_counts.index(n_regions) :])

    # Clusters that are finer than Ward's gather round random sites.
    n_clusters = len(places) // 3
    while n_clusters > cluster_counts[0]:
        clusterings.append(nearest_of_first(n_clusters))
        n_clusters //= 3

    positions = first_principal_component(places)
    splits = []
    for clusters in clusterings:
        cluster_positions = np.bincount(clusters, positions) / np.maximum(1, np.bincount(clusters))
        splits.append(assign_clusters_to_folds(np.bincount(clusters, sizes), cluster_positions, k)[clusters])
    return regions, moves, splits


def _regions_by_cluster(regions: np.ndarray, clusterings: list[np.ndarray]) -> np.ndarray:
    """Return a mask of the regions in each distinct cluster, largest first. No region lies in two clusters."""
    _, first_sites = np.unique(regions, return_index=True)
    masks = [np.unique(clusters[first_sites])[:, None] == clusters[first_sites] for clusters in clusterings]
    distinct = np.unique(np.concatenate(masks), axis=0)
    return distinct[np.argsort(-distinct.sum(axis=1), kind="stable")]
