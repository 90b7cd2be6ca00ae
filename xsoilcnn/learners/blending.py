"""The weights of a stack, from out-of-fold predictions.

Few, clustered rows give noisy weights. So each is a least-squares estimate that is drawn towards a prior, and the more
so the larger its sampling error over whole groups is.
"""

import numpy as np

# How far the weights are expected to lie from even, as the variance of a Gaussian prior on each before their sum is
# fixed. With two models it gives each weight a standard deviation of 0.5.
BLEND_PRIOR_VARIANCE = 0.5


def blend(predictions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean of `predictions` over their first axis, for `weights` that sum to 1 along it."""
    # Adding differences from one model keeps the sum of the weights at exactly 1, however they were rounded.
    last = predictions[-1]
    blended = last.copy()
    for prediction, weight in zip(predictions[:-1], weights[:-1], strict=True):
        blended += weight * (prediction - last)
    return blended


def blend_weights(predictions: np.ndarray, observed: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return non-negative weights that sum to 1, for a weighted mean of several models.

    They minimise ``sum((observed - weights @ predictions)**2) + penalty * sum((weights - even)**2)``, where the penalty
    is the variance of the noise over `BLEND_PRIOR_VARIANCE`. With two models, that is the least-squares weight, drawn
    towards 0.5 by its standard error over groups, and clipped to lie from 0 to 1.

    Parameters
    ----------
    predictions : ndarray of shape (n_models, n_samples)
        Each model's out-of-fold predictions.
    observed : ndarray of shape (n_samples,)
        The values that they predict.
    groups : ndarray of shape (n_samples,)
        Labels of rows whose errors may be correlated.

    Returns
    -------
    ndarray of shape (n_models,)
        The weights. They are even if there are under two groups, or if the models all agree.
    """
    n_models = len(predictions)
    if len(np.unique(groups)) < 2 or (predictions == predictions[0]).all():
        return np.full(n_models, 1 / n_models)
    penalty = _noise_variance(predictions, observed, groups) / BLEND_PRIOR_VARIANCE
    # For weights that sum to 1, both terms of the objective are quadratic forms in the weights.
    errors = predictions - observed
    centring = np.eye(n_models) - 1 / n_models
    return _minimise_on_simplex(_cross_products(errors, errors) + penalty * centring)


def _noise_variance(predictions: np.ndarray, observed: np.ndarray, groups: np.ndarray) -> float:
    """Return the variance of independent errors that would leave the weights as uncertain as the grouped errors do.

    This is the trace of the middle of the cluster-robust covariance, over that of the regressors' cross products.
    """
    even_blend = predictions.mean(axis=0)
    deviations = predictions - even_blend
    even_residuals = observed - even_blend
    # The deviations sum to zero over the models, so one of them is redundant.
    regressors = deviations[:-1]
    normal_matrix = _cross_products(regressors, regressors)
    slopes = np.linalg.lstsq(normal_matrix, (regressors * even_residuals).sum(axis=1), rcond=None)[0]
    residuals = even_residuals - (slopes[:, None] * regressors).sum(axis=0)
    variances = [_variance_of_sum(deviation * residuals, groups) for deviation in deviations]
    return sum(variances) / np.square(deviations).sum()


def _variance_of_sum(terms: np.ndarray, groups: np.ndarray) -> float:
    """Estimate the variance of the sum of `terms`, which is 0, if only whole groups are independent."""
    labels, group_of_row = np.unique(groups, return_inverse=True)
    group_sums = np.bincount(group_of_row, terms)
    return np.square(group_sums).sum() * len(labels) / (len(labels) - 1)


def _cross_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return ``first @ second.T`` without BLAS, whose result could depend on its number of threads."""
    return np.einsum("in,jn->ij", first, second)


def _minimise_on_simplex(matrix: np.ndarray) -> np.ndarray:
    """Return the non-negative `w` with a sum of 1 that minimises ``w @ matrix @ w``, for a semidefinite `matrix`."""
    from scipy.optimize import nnls

    eigenvalues, eigenvectors = np.linalg.eigh(matrix / np.trace(matrix))
    root = np.sqrt(eigenvalues.clip(min=0))[:, None] * eigenvectors.T
    # Non-negative least squares minimises w @ matrix @ w + (sum(w) - 1)**2. The first term grows with the square of
    # w's scale, so that solution is an exact multiple of ours.
    design = np.vstack([root, np.ones(len(matrix))])
    response = np.append(np.zeros(len(matrix)), 1.0)
    unscaled, _ = nnls(design, response)
    return unscaled / unscaled.sum()
