"""One Gaussian mixture, and the run of EM that fits it."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from xsoilcnn.mixtures.covariances import Constraints, count_parameters
from xsoilcnn.mixtures.em import SINGULAR_SHARE, classify, fill_whitening, iterate_em

MAX_EM_STEPS = 10_000


class Membership(NamedTuple):
    """How rows belong to the components of a mixture. All fields are NaN for a row with NaN.

    Attributes
    ----------
    posterior : ndarray of shape (n_components, n_rows)
    component : ndarray of shape (n_rows,)
        The likeliest component, numbered from 0.
    max_posterior : ndarray of shape (n_rows,)
        That component's posterior.
    log_peak : ndarray of shape (n_rows,)
        The log of that component's weight × density.
    """

    posterior: np.ndarray
    component: np.ndarray
    max_posterior: np.ndarray
    log_peak: np.ndarray

    @property
    def log_density(self) -> np.ndarray:
        """The log of the whole mixture's density at each row."""
        return self.log_peak - np.log(self.max_posterior)

    @property
    def is_member(self) -> np.ndarray:
        """Whether a component is a row's likeliest, of shape (n_components, n_rows)."""
        return self.component == np.arange(len(self.posterior))[:, None]


@dataclass(frozen=True, eq=False)
class Mixture:
    """A fitted Gaussian mixture. The fields' names are keys of the zones file.

    Attributes
    ----------
    family : str
        The covariance family, such as "VVI".
    weights : ndarray of shape (n_components,)
    means : ndarray of shape (n_components, n_features)
    covariances : ndarray of shape (n_components, n_features, n_features)
        Full matrices, whatever the family.
    loglik : float
        The log-likelihood of the rows that it was fitted on.
    n_rows : int
        The number of those rows.
    """

    family: str
    weights: np.ndarray
    means: np.ndarray = field(repr=False)
    covariances: np.ndarray = field(repr=False)
    loglik: float
    n_rows: int

    @property
    def n_components(self) -> int:
        """The number of components."""
        return len(self.weights)

    @property
    def n_parameters(self) -> int:
        """The number of free weights, means and covariance terms."""
        return count_parameters(self.family, *self.means.shape)

    @property
    def bic(self) -> float:
        """2 × log-likelihood − parameters × ln(rows). Larger is better."""
        return 2 * self.loglik - self.n_parameters * math.log(self.n_rows)

    def reorder(self, order: np.ndarray) -> "Mixture":
        """Return the same mixture with its components in this `order`."""
        return replace(self, weights=self.weights[order], means=self.means[order], covariances=self.covariances[order])

    def membership(self, columns: np.ndarray) -> Membership:
        """Classify values of shape (n_features, n_rows)."""
        n_components, n_features = self.means.shape
        if len(columns) != n_features:
            raise ValueError(f"The mixture has {n_features} features, and the data have {len(columns)}.")

        # A read-only array would make numba compile the kernels again, so such arrays are copied.
        weights = np.array(self.weights)
        means = np.array(self.means)
        covariances = np.array(self.covariances)
        columns = np.require(columns, np.float64, ["C", "W"])

        whitening = np.empty((n_components, n_features + 1, n_features + 1))
        if not fill_whitening(weights, means, covariances, np.zeros(n_features), whitening):
            raise ValueError("A covariance of the mixture is singular. Fit it again.")
        result = classify(columns, whitening, Constraints.from_family(self.family).is_diagonal)
        log_peak, total, component = result[n_components:]
        return Membership(result[:n_components], component, 1 / total, log_peak)


class CentredData:
    """Values of shape (n_rows, n_features), centred and transposed for the kernels.

    Attributes
    ----------
    centre : ndarray of shape (n_features,)
    columns : ndarray of shape (n_features, n_rows)
    min_variances : ndarray of shape (n_features,)
        A component with no more variance than this is singular.
    """

    def __init__(self, rows: np.ndarray) -> None:
        # The median, unlike the mean, turns a constant into exact zeros.
        self.centre = np.median(rows, axis=0)
        self.columns = np.ascontiguousarray((rows - self.centre).T, np.float64)
        self.min_variances = SINGULAR_SHARE * self.columns.var(axis=1)


class Moments(NamedTuple):
    """The state of EM: all that the next M-step needs. `covariances.estimate_covariances` describes the arrays."""

    counts: np.ndarray
    means: np.ndarray
    scatter: np.ndarray
    axes: np.ndarray

    @classmethod
    def from_partition(cls, columns: np.ndarray, labels: np.ndarray) -> "Moments":
        """Compute the moments of the clusters that `labels` makes of values of shape (n_features, n_rows)."""
        clusters = [columns[:, labels == label] for label in np.unique(labels)]
        counts = np.array([cluster.shape[1] for cluster in clusters], np.float64)
        means = np.array([cluster.mean(axis=1) for cluster in clusters])
        covariances = np.array([np.atleast_2d(np.cov(cluster, bias=True)) for cluster in clusters])
        scatter = covariances * counts[:, None, None]
        # All components start from the principal axes of the pooled scatter, longest first.
        pooled_axes = np.linalg.eigh(scatter.sum(axis=0)).eigenvectors.T[::-1]
        return cls(counts, means, scatter, np.array([pooled_axes] * len(clusters), order="C"))


class EMResult(NamedTuple):
    """A mixture, whose `loglik` is NaN if it is singular, and the moments from which EM would carry on."""

    mixture: Mixture
    moments: Moments


def run_em(data: CentredData, family: str, start: Moments, tolerance: float, max_steps: int = MAX_EM_STEPS) -> EMResult:
    """Run EM from `start` until the log-likelihood changes by less than `tolerance` × (1 + its size)."""
    n_features, n_rows = data.columns.shape
    constraints = Constraints.from_family(family)
    moments = Moments(*(array.copy() for array in start))
    if constraints.is_diagonal:
        moments.axes[:] = np.eye(n_features)
    weights = np.zeros_like(moments.counts)
    means = np.zeros_like(moments.means)
    covariances = np.zeros_like(moments.scatter)
    loglik = iterate_em(
        data.columns,
        data.min_variances,
        (constraints.volume, constraints.shape, constraints.orientation),
        tuple(moments),
        (weights, means, covariances),
        tolerance,
        max_steps,
    )
    return EMResult(Mixture(family, weights, means + data.centre, covariances, loglik, n_rows), moments)
