"""The linear algebra of `KernelRidge`. Torch runs it on one thread, so its result does not depend on the machine's."""

from collections.abc import Sequence

import numpy as np
import torch

from xsoilcnn._core.tensors import torch_task
from xsoilcnn.learners.kriging import Survey

# Added to the diagonal of the kernel among the centres, which is nearly singular.
JITTER = 1e-3
# Prior variances, for a target with a variance of 1: that of the intercept, and the first guess for other blocks.
INTERCEPT_VARIANCE = 100.0
FIRST_VARIANCE = 0.2
N_VARIANCE_UPDATES = 5
# The least standard deviation of the noise, so that an exact fit stays well conditioned.
MIN_NOISE = 0.01


def fit_trend(
    linear_blocks: Sequence[np.ndarray],
    similarities: np.ndarray,
    among_centres: np.ndarray,
    observed: np.ndarray,
    survey: Survey,
) -> np.ndarray:
    """Fit a ridge regression by generalised least squares, with a penalty for each block of features.

    Parameters
    ----------
    linear_blocks : sequence of ndarray of shape (n_samples, n_block_features)
        The features that enter linearly.
    similarities : ndarray of shape (n_samples, n_centres)
        The kernel between the rows and its centres.
    among_centres : ndarray of shape (n_centres, n_centres)
        The kernel among the centres.

    Returns
    -------
    ndarray
        The intercept, the coefficients of the linear features, and those of the similarities.
    """
    mean = observed.mean(dtype=np.float64)
    scale = observed.std(dtype=np.float64) or 1.0
    with torch_task():
        target = torch.from_numpy((observed - mean) / scale).double()
        # Nyström's features: a plain ridge penalty on them is the kernel's own norm.
        identity = torch.eye(len(among_centres), dtype=torch.float64)
        root = torch.linalg.cholesky(torch.from_numpy(among_centres).double() + JITTER * identity)
        to_features = torch.linalg.solve_triangular(root.T, identity, upper=True)
        blocks = [
            torch.ones((len(target), 1), dtype=torch.float64),
            *(torch.from_numpy(block).double() for block in linear_blocks),
            torch.from_numpy(similarities).double() @ to_features,
        ]
        design = torch.hstack(blocks)
        block_of_column = torch.repeat_interleave(torch.tensor([block.shape[1] for block in blocks]))

        # A trend on the first block alone leaves the residuals most of their spatial pattern.
        n_first = 1 + linear_blocks[0].shape[1]
        first = design[:, :n_first]
        residuals = target - first @ _ridge(first, target, block_of_column[:n_first], n_updates=0)
        # Least squares has taken some of that pattern for a trend, which a first generalised fit gives back.
        whitened = _whiten(torch.column_stack([target, first]), residuals, survey)
        residuals = target - first @ _ridge(whitened[:, 1:], whitened[:, 0], block_of_column[:n_first], n_updates=0)
        whitened = _whiten(torch.column_stack([target, design]), residuals, survey)
        coefficients = _ridge(whitened[:, 1:], whitened[:, 0], block_of_column, N_VARIANCE_UPDATES)
        coefficients[-len(to_features) :] = to_features @ coefficients[-len(to_features) :]
        in_units = coefficients.numpy() * scale
    in_units[0] += mean
    return in_units


def _whiten(columns: torch.Tensor, residuals: torch.Tensor, survey: Survey) -> torch.Tensor:
    """Transform the `columns` of a regression so that its `residuals` would be independent, with a variance of 1."""
    fit = survey.fit_covariance(residuals.numpy())
    if fit is None:
        return columns / residuals.square().mean().sqrt().clamp(min=MIN_NOISE)
    return torch.from_numpy(survey.whiten(columns.numpy(), residuals.numpy(), fit.covariance))


def _ridge(design: torch.Tensor, target: torch.Tensor, block_of_column: torch.Tensor, n_updates: int) -> torch.Tensor:
    """Return the posterior mean of a linear model whose noise has a variance of 1.

    The coefficients of a block share a prior variance. Each of `n_updates` moves those towards the largest marginal
    likelihood, by MacKay's (1992) rule. Block 0 is the intercept, whose variance stays.
    """
    gram = design.T @ design
    moments = design.T @ target
    variances = torch.full((int(block_of_column.max()) + 1,), FIRST_VARIANCE, dtype=torch.float64)
    variances[0] = INTERCEPT_VARIANCE
    for update in range(n_updates + 1):
        prior_precision = 1 / variances[block_of_column]
        root = torch.linalg.cholesky(gram + torch.diag(prior_precision))
        coefficients = torch.cholesky_solve(moments[:, None], root)[:, 0]
        if update < n_updates:
            # How far each coefficient is determined by the data and not by its prior, from 0 to 1.
            determined = 1 - torch.cholesky_inverse(root).diagonal() * prior_precision
            squares = torch.bincount(block_of_column, coefficients.square())
            n_determined = torch.bincount(block_of_column, determined)
            # The small terms keep a block from being switched off for good.
            variances[1:] = ((squares + 1e-3) / (n_determined + 0.5))[1:]
    return coefficients
