"""The mixture search as a scikit-learn estimator. It imports scikit-learn, so the package loads it on first use."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from xsoilcnn._core.checks import as_integer
from xsoilcnn.mixtures.bic import plot_bic
from xsoilcnn.mixtures.mixture import Membership
from xsoilcnn.mixtures.search import search_mixtures

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class MixtureSearch(DensityMixin, BaseEstimator):
    """A Gaussian mixture whose number of components and covariance family are chosen by BIC.

    The families are the fourteen of mclust (Scrucca et al. 2016), of which scikit-learn's ``GaussianMixture`` has VII,
    VVI, EEE and VVV. Covariances are maximum-likelihood ones, with no ridge. EM starts from two deterministic
    hierarchies, and the leading fits are then converged tightly. Features are used as they are, so scale them first.

    Parameters
    ----------
    n_components : int or iterable of int, default 1 to 9
        The number, or numbers, of components to try.
    families : str or iterable of str, optional
        The covariance families to try, such as "EEE". The letters say whether the components' volume, shape and axes
        are Equal, Variable or the Identity. By default all are tried: "E" and "V" for one feature, and only the six
        diagonal ones where there are no more rows than features.
    tol : float, default 1e-5
        EM stops when the log-likelihood changes by less than this share of its size.
    random_state : int, default 42
        Above 2,000 rows, it draws the 2,000 that the hierarchies are built on. EM uses all rows.

    Attributes
    ----------
    bic_ : pandas.DataFrame
        2 × log-likelihood − parameters × ln(rows), by number of components and family. **Larger wins**, unlike in
        scikit-learn. A fit that is singular, or that has too few rows for its parameters, is NaN.
    family_ : str
        The family of the best mixture, which the attributes below describe too.
    n_components_ : int
        Its number of components.
    weights_ : ndarray of shape (n_components,)
        The components' weights, which sum to 1.
    means_ : ndarray of shape (n_components, n_features)
        The components' means.
    covariances_ : ndarray of shape (n_components, n_features, n_features)
        The components' covariances, as full matrices whatever the family.
    loglik_ : float
        The log-likelihood of the training rows.
    n_parameters_ : int
        The number of free parameters.
    labels_ : ndarray of shape (n_samples,)
        The likeliest component of each training row.

    Examples
    --------
    >>> import numpy as np
    >>> import xsoilcnn as xs
    >>> rng = np.random.default_rng(0)
    >>> X = np.vstack([rng.normal(0, 1, (100, 2)), rng.normal(8, 1, (100, 2))])
    >>> search = xs.MixtureSearch(n_components=range(1, 5)).fit(X)
    >>> search.n_components_, search.family_, search.bic_.shape
    (2, 'EII', (4, 14))
    >>> np.bincount(search.predict(X)).tolist()
    [100, 100]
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
        """Fit each number of components in each family, and keep the mixture with the largest BIC.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Finite values.
        y : None, default None
            Ignored. It is there for scikit-learn's pipelines.

        Returns
        -------
        MixtureSearch
            This estimator, fitted.
        """
        rows = validate_data(self, X, dtype=np.float64, ensure_min_samples=2)
        seed = as_integer("random_state", self.random_state, 0)
        best, bic = search_mixtures(rows, self.n_components, self.families, self.tol, seed)
        self.bic_ = bic
        self.mixture_ = best
        self.family_ = best.family
        self.n_components_ = best.n_components
        self.weights_ = best.weights
        self.means_ = best.means
        self.covariances_ = best.covariances
        self.loglik_ = best.loglik
        self.n_parameters_ = best.n_parameters
        self.labels_ = best.membership(rows.T).component.astype(np.int64)
        return self

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        """Run the search, and return each row's likeliest component.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Finite values.
        y : None, default None
            Ignored. It is there for scikit-learn's pipelines.

        Returns
        -------
        ndarray of shape (n_samples,)
            The components, numbered from 0.
        """
        return self.fit(X).labels_

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's likeliest component.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Finite values, scaled as at fitting.

        Returns
        -------
        ndarray of shape (n_samples,)
            The components, numbered from 0.
        """
        return self._membership(X).component.astype(np.int64)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return each row's probability of belonging to each component.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Finite values, scaled as at fitting.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
            The posteriors, which sum to 1 in each row.
        """
        return self._membership(X).posterior.T

    def score_samples(self, X: Any) -> np.ndarray:
        """Return the log of the mixture's density at each row.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Finite values, scaled as at fitting.

        Returns
        -------
        ndarray of shape (n_samples,)
            The natural logarithms.
        """
        return self._membership(X).log_density

    def score(self, X: Any, y: Any = None) -> float:
        """Return the log-likelihood per row.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Finite values, scaled as at fitting.
        y : None, default None
            Ignored. It is there for scikit-learn's pipelines.

        Returns
        -------
        float
            The mean of `score_samples`.
        """
        return float(self.score_samples(X).mean())

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each family's BIC against the number of components.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw. By default in a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes drawn on.
        """
        check_is_fitted(self)
        return plot_bic(self.bic_, ax)

    def _membership(self, X: Any) -> Membership:
        check_is_fitted(self)
        rows = validate_data(self, X, dtype=np.float64, reset=False)
        return self.mixture_.membership(rows.T)
