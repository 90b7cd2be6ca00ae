"""Ruling out reference rows by matrix products, so that the exact search is left with few.

Queries that lie close together need nearly the same reference rows, so they are handled in groups. Each query has a
*limit*: a squared distance beyond which a row can be neither its nearest nor within the radius. A row is ruled out
when a lower bound of its squared distance exceeds the limit of every query in the group.

The bounds come from principal axes, since a distance along some of them is no larger than the whole. Each is tighter
and dearer than the last: the distance to the group's box, the distance along the leading axes, and that along all.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from xsoilcnn._core.tensors import linear, torch_task

QUERIES_PER_GROUP = 512
# The principal axes that the first and the second bound use.
N_BOX_AXES = 8
N_LEADING_AXES = 30
# This many rows near a group's centre set its first limits.
N_CENTRAL_ROWS = 256
# Rows are padded to a multiple of this, since each new shape of product is compiled.
ROW_MULTIPLE = 256
# Products of this many rows stay in a processor's cache.
ROWS_PER_CPU_BATCH = 512


class Shortlister:
    """Finds the `reference` rows, of shape (n_rows, n_features), that an exact search must look at."""

    def __init__(self, reference: np.ndarray, device: str) -> None:
        self._device = device
        with torch_task(device), torch.inference_mode():
            rows = torch.tensor(reference, device=device)
            self._mean = rows.mean(0)
            centred = (rows - self._mean).double()
            eigenvectors = torch.linalg.eigh(centred.T @ centred).eigenvectors
            self._axes = eigenvectors.T.flip(0).float().contiguous()
            # Far more than rounding can add to a squared distance, as a share of the two squared norms.
            self._tolerance = 8 * (len(self._axes) + 16) * torch.finfo(torch.float32).eps

            rotated = self._rotate(reference)
            self._squared_norms = rotated.square().sum(1)
            self._box_coordinates = rotated[:, :N_BOX_AXES].T.contiguous()
            self._positions = torch.arange(len(rotated), device=device)
            self._leading_terms = self._reference_terms(rotated[:, :N_LEADING_AXES])
            self._full_terms = self._reference_terms(rotated)

    def shortlist(self, queries: np.ndarray, radius: float) -> list[tuple[np.ndarray, np.ndarray]]:
        """Split the queries into groups, and return the positions of each group and of its candidates.

        The candidates are all reference rows that may be nearest to one of the group, or within `radius` of it.
        """
        shortlists = []
        with torch_task(self._device), torch.inference_mode():
            rotated = self._rotate(queries)
            for group in _split_into_groups(rotated[:, :N_BOX_AXES].cpu().numpy(), np.arange(len(queries))):
                # Repeating queries gives every group one shape.
                padded_group = torch.from_numpy(np.resize(group, QUERIES_PER_GROUP)).to(self._device)
                candidates = self._find_candidates(rotated[padded_group], radius**2)
                shortlists.append((group, candidates.cpu().numpy()))
        return shortlists

    def _rotate(self, rows: np.ndarray) -> Tensor:
        """Return the coordinates of `rows` along the principal axes."""
        return linear(torch.from_numpy(rows).to(self._device) - self._mean, self._axes)

    def _reference_terms(self, coordinates: Tensor) -> Tensor:
        """Return (−2r, 1, r²) for each row r. Its product with (q, q², 1) is |q − r|², here less a tolerance."""
        squares = coordinates.square().sum(1) - self._tolerance * self._squared_norms
        return torch.column_stack([-2 * coordinates, torch.ones_like(squares), squares])

    def _find_candidates(self, queries: Tensor, squared_radius: float) -> Tensor:
        """Return the positions of the reference rows that no bound rules out for one group of rotated queries."""
        query_norms = queries.square().sum(1)
        has_trailing_axes = queries.shape[1] > N_LEADING_AXES

        def query_terms(coordinates: Tensor, limits: Tensor | float = 0) -> Tensor:
            """Return (q, q², 1), whose product with a row's terms is a lower bound of |q − r|², less `limits`."""
            squares = coordinates.square().sum(1) - self._tolerance * query_norms - limits
            return torch.column_stack([coordinates, squares, torch.ones_like(squares)])

        def limits_from(lower_bounds: Tensor, rows: Tensor) -> Tensor:
            """Return each query's limit, from its bounds to `rows` along all axes, which err by the tolerance."""
            margin = 2 * self._tolerance * (query_norms + self._squared_norms[rows].max())
            return (lower_bounds.amin(0) + margin).clamp(min=squared_radius)

        leading = queries[:, :N_LEADING_AXES]
        full_query_terms = query_terms(queries)
        mean_bounds = self._leading_terms @ query_terms(leading).mean(0)
        central_rows = mean_bounds.topk(min(N_CENTRAL_ROWS, len(mean_bounds)), largest=False, sorted=False).indices
        limits = limits_from(linear(self._full_terms[central_rows], full_query_terms), central_rows)

        # The first bound: the distance to the group's box.
        box_bounds = self._squared_distances_to_box(queries)
        box_bounds -= self._tolerance * (self._squared_norms + query_norms.max())
        candidates = _drop_beyond_limit(self._positions, box_bounds - limits.max())

        # The second: the distance to each query along the leading axes.
        if has_trailing_axes:
            terms_less_limits = query_terms(leading, limits)
            excess = [linear(batch, terms_less_limits).amin(1) for batch in _batches(self._leading_terms, candidates)]
            candidates = _drop_beyond_limit(candidates, torch.cat(excess))
        elif candidates.is_cpu:
            # With so few features, the exact search costs less than a product.
            return candidates

        # The third: the distance along all axes, which also tightens the limits.
        bounds = [linear(batch, full_query_terms) for batch in _batches(self._full_terms, candidates)]
        limits = limits_from(torch.stack([batch.amin(0) for batch in bounds]), candidates)
        excess = [batch.sub_(limits).amin(1) for batch in bounds]
        return _drop_beyond_limit(candidates, torch.cat(excess))

    def _squared_distances_to_box(self, queries: Tensor) -> Tensor:
        """Return each reference row's squared distance to the queries' bounding box, along the first axes."""
        query_coordinates = queries[:, :N_BOX_AXES, None]
        nearest_in_box = self._box_coordinates.clamp(query_coordinates.amin(0), query_coordinates.amax(0))
        return nearest_in_box.sub_(self._box_coordinates).square_().sum(0)


def _drop_beyond_limit(rows: Tensor, excess: Tensor) -> Tensor:
    """Drop the `rows` whose bound exceeds the limit. `excess` is by how much, and may be padded.

    NaN, from an overflow, rules nothing out.
    """
    is_beyond = excess[: len(rows)] > 0
    return rows[~is_beyond]


def _batches(terms: Tensor, rows: Tensor) -> Iterator[Tensor]:
    """Yield the `rows` of `terms` in batches, padded by repeating the last row."""
    n_missing = -len(rows) % ROW_MULTIPLE
    padded = torch.cat([rows, rows[-1:].expand(n_missing)])
    batch_size = ROWS_PER_CPU_BATCH if rows.is_cpu else len(padded)
    for batch in padded.split(batch_size):
        yield terms.index_select(0, batch)


def _split_into_groups(points: np.ndarray, positions: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the `positions` of neighbouring points, by halving across the widest axis. All groups but one are full."""
    if len(points) <= QUERIES_PER_GROUP:
        yield positions
        return
    n_groups = math.ceil(len(points) / QUERIES_PER_GROUP)
    n_in_first_half = QUERIES_PER_GROUP * (n_groups // 2)
    sample = points[:: 1 + len(points) // QUERIES_PER_GROUP].astype(np.float64)
    widest_axis = sample.var(axis=0).argmax()
    order = np.argpartition(points[:, widest_axis], n_in_first_half)
    for half in (order[:n_in_first_half], order[n_in_first_half:]):
        yield from _split_into_groups(points[half], positions[half])
