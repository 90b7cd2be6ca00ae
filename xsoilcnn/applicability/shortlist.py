"""Ruling out reference rows by matrix products, so that the exact search is left with few.

A distance along the first principal axes is no larger than the whole. Queries that lie close together
need nearly the same reference rows, so they are bounded as a group: by their box, on a few axes, and on all.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from xsoilcnn._core.tensors import linear, torch_task

GROUP = 512
BOX_AXES, FIRST_AXES = 8, 30
SCOUTS = 256  # rows near a group's middle, which give its first upper bounds
# Products come in few shapes, since each new one is compiled; on a processor, they also stay in its cache.
ROWS_PER_STEP, ROWS_ON_CPU = 256, 512


class Shortlister:
    def __init__(self, reference: np.ndarray, device: str) -> None:
        self._device = device
        with torch_task(device), torch.inference_mode():
            rows = torch.tensor(reference, device=device)
            self._middle = rows.mean(0)
            centred = (rows - self._middle).double()
            self._axes = torch.linalg.eigh(centred.T @ centred).eigenvectors.T.flip(0).float().contiguous()
            # Far more than rounding can add to a squared distance, as a share of the two squared norms.
            self._slack = 8 * (len(self._axes) + 16) * torch.finfo(torch.float32).eps
            turned = self._turned(reference)
            self._norms, self._leading = turned.square().sum(1), turned[:, :BOX_AXES].T.contiguous()
            self._everyone = torch.arange(len(turned), device=device)
            # With (q, a, 1), a line gives −2q·r + a + r², less the slack: with a = q², a bound of |q − r|².
            ones, margins = torch.ones_like(self._norms), self._slack * self._norms
            self._tables = [
                torch.column_stack([-2 * part, ones, part.square().sum(1) - margins])
                for part in (turned[:, :FIRST_AXES], turned)
            ]

    def groups(self, queries: np.ndarray, radius: float) -> list[tuple[np.ndarray, np.ndarray]]:
        """Positions in `queries`, with all reference rows that may be nearest to one, or within `radius` of it."""
        with torch_task(self._device), torch.inference_mode():
            turned = self._turned(queries)
            groups = _halve(turned[:, :BOX_AXES].cpu().numpy(), np.arange(len(queries)))
            # Repeating queries gives every group one shape.
            filled = ((own, torch.from_numpy(np.resize(own, GROUP)).to(self._device)) for own in groups)
            return [(own, self._candidates(turned[rows], radius**2).cpu().numpy()) for own, rows in filled]

    def _turned(self, rows: np.ndarray) -> Tensor:
        return linear(torch.from_numpy(rows).to(self._device) - self._middle, self._axes)

    def _candidates(self, queries: Tensor, least_reach: float) -> Tensor:
        (few, every), norms = self._tables, queries.square().sum(1)

        def against(table: Tensor, reach: Tensor | float) -> Tensor:
            """Lines whose product with `table` is a lower bound of the squared distance, less `reach`."""
            own = queries[:, : table.shape[1] - 2]
            return torch.column_stack([own, own.square().sum(1) - self._slack * norms - reach, torch.ones_like(norms)])

        def reach_from(lower: Tensor, rows: Tensor) -> Tensor:
            return (lower.amin(0) + 2 * self._slack * (norms + self._norms[rows].max())).clamp(min=least_reach)

        scouts = (few @ against(few, 0).mean(0)).topk(min(SCOUTS, len(few)), largest=False, sorted=False).indices
        whole = against(every, 0)
        reach = reach_from(linear(every[scouts], whole), scouts)

        leading = queries[:, : len(self._leading), None]
        to_box = self._leading.clamp(leading.amin(0), leading.amax(0)).sub_(self._leading).square_().sum(0)
        kept = _unless(to_box - self._slack * (self._norms + norms.max()) - reach.max(), self._everyone)
        if few.shape != every.shape:
            first = against(few, reach)
            kept = _unless(torch.cat([linear(rows, first).amin(1) for rows in _steps(few, kept)]), kept)
        elif kept.is_cpu:
            # With so few features, the exact search costs less than a product.
            return kept
        lower = [linear(rows, whole) for rows in _steps(every, kept)]
        reach = reach_from(torch.stack([part.amin(0) for part in lower]), kept)
        return _unless(torch.cat([part.sub_(reach).amin(1) for part in lower]), kept)


def _unless(excess: Tensor, rows: Tensor) -> Tensor:
    """The `rows` whose bound does not exceed the reach. NaN, from an overflow, rules nothing out."""
    return rows[~(excess[: len(rows)] > 0)]


def _steps(table: Tensor, rows: Tensor) -> Iterator[Tensor]:
    filled = torch.cat([rows, rows[-1:].expand(-len(rows) % ROWS_PER_STEP)])
    return (table.index_select(0, some) for some in filled.split(ROWS_ON_CPU if rows.is_cpu else len(filled)))


def _halve(points: np.ndarray, positions: np.ndarray) -> Iterator[np.ndarray]:
    """Groups of neighbouring `points`, by cutting across the widest axis. All but one are full."""
    if len(points) <= GROUP:
        yield positions
        return
    cut = GROUP * (-(-len(points) // GROUP) // 2)
    sample = points[:: 1 + len(points) // GROUP].astype(np.float64)
    order = np.argpartition(points[:, sample.var(axis=0).argmax()], cut)
    for half in (order[:cut], order[cut:]):
        yield from _halve(points[half], positions[half])
