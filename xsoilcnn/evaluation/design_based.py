"""Estimates of a map's quality from a probability sample, with their standard errors.

The estimators are those of Brus, Kempen and Heuvelink (2011). Each score is a function of weighted means. Its standard
error is that of its first-order expansion in the points, which for a plain mean is the textbook formula. A map has
infinitely many places, so there is no correction for a finite population.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from xsoilcnn._core.groups import number_groups


class Score(NamedTuple):
    """An estimate for the whole area, and its standard error over repeated samples."""

    estimate: float
    standard_error: float


@dataclass(frozen=True, eq=False)
class SamplingDesign:
    """How the points of a probability sample were drawn. Each attribute has shape (n_points,).

    Attributes
    ----------
    weights
        The area that each point stands for, in any unit.
    strata
        The number of each point's stratum.
    clusters
        A number that is equal for the points of a stratum that were drawn together.

    Examples
    --------
    >>> design = SamplingDesign(np.ones(4), np.zeros(4, int), np.arange(4))
    >>> design.mean(np.array([1.0, 1.0, 1.0, 5.0]))
    Score(estimate=2.0, standard_error=1.0)
    """

    weights: np.ndarray
    strata: np.ndarray
    clusters: np.ndarray

    def within(self, is_inside: np.ndarray) -> "SamplingDesign":
        """Return the design for a part of the area. The other points stay, since it was chance how many fell inside."""
        return replace(self, weights=self.weights * is_inside)

    def mean(self, values: np.ndarray) -> Score:
        """Estimate the mean of `values` over the area."""
        estimate = self._average(values)
        return Score(estimate, self._standard_error(values - estimate))

    def rmse(self, observed: np.ndarray, predicted: np.ndarray) -> Score:
        """Estimate the root mean squared error."""
        mse = self.mean((predicted - observed) ** 2)
        if mse.estimate == 0:
            return mse
        root = math.sqrt(mse.estimate)
        return Score(root, mse.standard_error / (2 * root))

    def nse(self, observed: np.ndarray, predicted: np.ndarray) -> Score:
        """Estimate the Nash–Sutcliffe efficiency."""
        return self._skill((predicted - observed) ** 2, self._squared_deviations(observed))

    def ccc(self, observed: np.ndarray, predicted: np.ndarray) -> Score:
        """Estimate Lin's concordance correlation coefficient."""
        errors = predicted - observed
        bias = self._average(errors)
        # Their mean is the squared bias, and each moves it as its point does.
        bias_terms = bias * (2 * errors - bias)
        by_chance = self._squared_deviations(observed) + self._squared_deviations(predicted) + bias_terms
        return self._skill(errors**2, by_chance)

    def _skill(self, losses: np.ndarray, reference_losses: np.ndarray) -> Score:
        """Estimate one minus the ratio of two means."""
        reference = self._average(reference_losses)
        if reference == 0:
            return Score(math.nan, math.nan)
        ratio = self._average(losses) / reference
        return Score(1 - ratio, self._standard_error((losses - ratio * reference_losses) / reference))

    def _squared_deviations(self, values: np.ndarray) -> np.ndarray:
        # Shifted by one of the values, so that a constant series gives exactly 0.
        shifted = values - values[self.weights.argmax()]
        return (shifted - self._average(shifted)) ** 2

    def _average(self, values: np.ndarray) -> float:
        return float(np.average(values, weights=self.weights))

    def _standard_error(self, influences: np.ndarray) -> float:
        """Return the standard error of the weighted mean of `influences`, which is itself 0."""
        draw_of_point = number_groups(self.strata, self.clusters)
        if len(np.unique(draw_of_point[self.weights > 0])) < 2:
            return math.nan
        shares = np.bincount(draw_of_point, self.weights * influences) / self.weights.sum()
        _, first_points = np.unique(draw_of_point, return_index=True)
        _, stratum_of_draw, counts = np.unique(self.strata[first_points], return_inverse=True, return_counts=True)
        n_draws = counts[stratum_of_draw]
        stratum_means = np.bincount(stratum_of_draw, shares)[stratum_of_draw] / n_draws
        squares = (shares - stratum_means) ** 2 * n_draws / np.maximum(n_draws - 1, 1)
        # A stratum with one draw shows no spread. Its distance from the overall mean errs on the safe side.
        return math.sqrt(np.where(n_draws > 1, squares, shares**2).sum())
