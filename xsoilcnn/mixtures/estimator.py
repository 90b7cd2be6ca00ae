"""The mixture search as a scikit-learn estimator. Nothing else in the package imports this module."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from xsoilcnn._core.checks import as_integer
from xsoilcnn.mixtures.mixture import Membership
from xsoilcnn.mixtures.search import plot_bic, search_mixtures

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class MixtureSearch(DensityMixin, BaseEstimator):
    """A Gaussian mixture whose number of components and covariance family are chosen by BIC.

    The families are the fourteen of mclust (Scrucca et al. 2016), of which scikit-learn's ``GaussianMixture`` has VII,
    VVI, EEE and VVV. Covariances are maximum-likelihood ones, with no ridge. EM starts from two deterministic
    hierarchies, and the leading fits are then converged tightly. Features are used as they are, so scale them first.

    Parameters
    ----------
    n_components
        The number, or numbers, of components to try.
    families
        The families to try. By default all: "E" and "V" for one feature, and only the six diagonal ones
        where there are no more rows than features.
    tol
        EM stops when the log-likelihood changes by less than this share of its size.
    random_state
        Above 2,000 rows, it draws the 2,000 that the hierarchies are built on. EM uses all rows.

    Attributes
    ----------
    bic_
        A table of components × family: 2 × log-likelihood − parameters × ln(rows). **Larger wins**, unlike in
        scikit-learn. A fit that is singular, or that has too few rows for its parameters, is NaN.
    family_, n_components_, weights_, means_, covariances_, loglik_, n_parameters_
        Those of the best mixture. Covariances are full matrices, whatever the family.
    labels_
        The likeliest component of each training row.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = np.r_[rng.normal(0, 1, (100, 2)), rng.normal(8, 1, (100, 2))]
    >>> search = MixtureSearch(range(1, 5)).fit(X)
    >>> search.n_components_, search.family_, search.bic_.shape
    (2, 'EII', (4, 14))
    """

    def __init__(
        self,
        n_components: int | Iterable[int] = tuple(range(1, 10)),
        families: str | Iterable[str] | None = None,
        *,
        tol: float = 1e-5,
        random_state: int = 42,
    ) -> None:
        self.n_components = n_components
        self.families = families
        self.tol = tol
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        rows = validate_data(self, X, dtype=np.float64, ensure_min_samples=2)
        seed = as_integer("random_state", self.random_state, 0)
        best, self.bic_ = search_mixtures(rows, self.n_components, self.families, self.tol, seed)
        self.mixture_, self.family_, self.n_components_ = best, best.family, best.n_components
        self.weights_, self.means_, self.covariances_ = best.weights, best.means, best.covariances
        self.loglik_, self.n_parameters_ = best.loglik, best.n_parameters
        self.labels_ = best.membership(rows.T).component.astype(np.int64)
        return self

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        return self.fit(X).labels_

    def predict(self, X: Any) -> np.ndarray:
        """Each row's likeliest component, numbered from 0."""
        return self._membership(X).component.astype(np.int64)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The (row, component) posteriors."""
        return self._membership(X).posterior.T

    def score_samples(self, X: Any) -> np.ndarray:
        """Each row's log-density."""
        return self._membership(X).log_density

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-density."""
        return float(self.score_samples(X).mean())

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each family's BIC against the number of components."""
        check_is_fitted(self)
        return plot_bic(self.bic_, ax)

    def _membership(self, X: Any) -> Membership:
        check_is_fitted(self)
        return self.mixture_.membership(validate_data(self, X, dtype=np.float64, reset=False).T)
