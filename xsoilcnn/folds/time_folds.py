"""Folds that also hold out dates, so that their gaps in time resemble those of the map's time steps."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from xsoilcnn.folds.place_folds import N_QUANTILES, even_quantiles
from xsoilcnn.folds.plan import Fold

N_RUN_COUNTS = 8
# The shares of the dates that no fold withholds. Their rows speak for the map's steps on sampled dates.
KEPT_SHARES = (0, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75)
# Holding out dates costs rows, so it must bring the mismatch down to this part of what it was.
MAX_MISMATCH_LEFT = 0.8
# Each target keeps this share of its rows in every fold's training, and this many to calibrate on if it has them.
MIN_TRAINING_SHARE = 0.3
MIN_VALIDATED_ROWS = 40


@dataclass(frozen=True, eq=False)
class TimeFolds:
    """Folds as positions among the rows, and quantiles of their held-out rows' gaps to the nearest training date."""

    folds: list[Fold]
    gaps: np.ndarray
    holds_out_dates: bool


def gaps_to_nearest(times: np.ndarray, sorted_others: np.ndarray) -> np.ndarray:
    """Return the gap from each of `times` to the nearest of the others."""
    after = np.searchsorted(sorted_others, times).clip(max=len(sorted_others) - 1)
    before = (after - 1).clip(min=0)
    return np.minimum(np.abs(times - sorted_others[before]), np.abs(times - sorted_others[after]))


class TimeMatcher:
    """Withholds runs of dates from folds of places.

    Parameters
    ----------
    times : ndarray of shape (n_rows,)
        Each row's time, as a number.
    place_folds : ndarray of shape (n_rows,)
        The fold of each row's place.
    is_measured : ndarray of shape (n_rows, n_targets)
        Which targets each row has.
    map_times : ndarray of shape (n_steps,)
        The map's time steps.

    Attributes
    ----------
    map_gaps : ndarray
        Quantiles of the gaps from the map's steps to the nearest sampled date.
    """

    def __init__(
        self, times: np.ndarray, place_folds: np.ndarray, is_measured: np.ndarray, map_times: np.ndarray
    ) -> None:
        self._dates, self._date_of_row = np.unique(times, return_inverse=True)
        self._place_folds = place_folds
        self._k = int(place_folds.max()) + 1
        self.map_gaps = even_quantiles(gaps_to_nearest(map_times, self._dates), N_QUANTILES)

        # Rows are counted by fold and date, so that trying a split takes no longer for a large survey.
        self._counts = np.zeros((self._k, len(self._dates), 1 + is_measured.shape[1]), int)
        np.add.at(self._counts, (place_folds, self._date_of_row), np.insert(is_measured, 0, True, axis=1))

    def best_folds(self, holds_out_places: bool) -> TimeFolds:
        """Return the folds whose gaps best match the map's. They are the folds of places, unless others do better.

        A fold validates the rows of its dates, and trains on none of those dates. If it `holds_out_places`, it
        validates only those rows that are also at its places, and trains on none of those places either.
        """
        best = np.zeros((self._k, len(self._dates)), bool)
        best_mismatch = MAX_MISMATCH_LEFT * self._mismatch(best, holds_out_places)
        for is_withheld in self._ways_to_withhold(holds_out_places):
            if not self._leaves_enough_rows(is_withheld, holds_out_places):
                continue
            mismatch = self._mismatch(is_withheld, holds_out_places)
            if mismatch < best_mismatch:
                best = is_withheld
                best_mismatch = mismatch

        folds = []
        for trains, validates in self._roles(best, holds_out_places):
            train = np.flatnonzero(trains[self._place_folds, self._date_of_row])
            validation = np.flatnonzero(validates[self._place_folds, self._date_of_row])
            folds.append((train, validation))
        return TimeFolds(folds, self._gaps(best, holds_out_places), bool(best.any()))

    def _ways_to_withhold(self, holds_out_places: bool) -> Iterator[np.ndarray]:
        """Yield masks of shape (k, n_dates): runs of dates of many lengths, which the folds withhold in turn."""
        n_dates = len(self._dates)
        # Kept dates come from the middle, since the longest gaps open at the ends.
        middle_first = np.argsort(np.abs(np.arange(n_dates) - (n_dates - 1) / 2), kind="stable")
        for n_kept in sorted({int(share * n_dates + 0.5) for share in KEPT_SHARES} - {n_dates}):
            dates = np.sort(middle_first[n_kept:])
            # With places held out too, several folds can share a run, and then runs can be longer.
            fewest_runs = min(2 if holds_out_places else self._k, len(dates))
            for n_runs in np.unique(np.geomspace(fewest_runs, len(dates), N_RUN_COUNTS).round().astype(int))[::-1]:
                run_of_date = np.arange(len(dates)) * n_runs // len(dates)
                n_turns = min(n_runs, self._k) if holds_out_places else self._k
                is_withheld = np.zeros((self._k, n_dates), bool)
                is_withheld[:, dates] = run_of_date % n_turns == np.arange(self._k)[:, None] % n_turns
                yield is_withheld

    def _roles(self, is_withheld: np.ndarray, holds_out_places: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each fold, yield which places' folds and dates train and which validate, each of shape (k, n_dates)."""
        is_kept = ~is_withheld.any(axis=0)
        for fold, in_run in enumerate(is_withheld):
            at_place = (np.arange(self._k) == fold)[:, None]
            if holds_out_places:
                yield ~at_place & ~in_run, at_place & (in_run | is_kept)
            else:
                validates = in_run | (at_place & is_kept)
                yield ~validates, validates

    def _leaves_enough_rows(self, is_withheld: np.ndarray, holds_out_places: bool) -> bool:
        totals = self._counts.sum(axis=(0, 1))
        n_validated = np.zeros_like(totals)
        for trains, validates in self._roles(is_withheld, holds_out_places):
            in_validation = self._counts[validates].sum(axis=0)
            if not in_validation[0] or (self._counts[trains].sum(axis=0) < MIN_TRAINING_SHARE * totals).any():
                return False
            n_validated += in_validation
        return bool((n_validated >= np.minimum(totals, MIN_VALIDATED_ROWS)).all())

    def _mismatch(self, is_withheld: np.ndarray, holds_out_places: bool) -> float:
        """Return W plus the difference of the means.

        Between regular visits the map has short gaps, which no fold can have. A few long ones then stand for them.
        """
        difference = self._gaps(is_withheld, holds_out_places) - self.map_gaps
        return float(np.abs(difference).mean() + abs(difference.mean()))

    def _gaps(self, is_withheld: np.ndarray, holds_out_places: bool) -> np.ndarray:
        n_rows = self._counts[:, :, 0]
        gaps = []
        for trains, validates in self._roles(is_withheld, holds_out_places):
            training_dates = self._dates[(n_rows * trains).any(axis=0)]
            gaps.append(np.repeat(gaps_to_nearest(self._dates, training_dates), (n_rows * validates).sum(axis=0)))
        return even_quantiles(np.concatenate(gaps), N_QUANTILES)
