"""The numba kernels of expectation-maximisation (EM).

Data have the shape (n_features, n_rows), and are worked through in blocks of rows that stay in the processor's cache.
The innermost loops run over a block's rows, so that they vectorise. Throughout, `k` counts components, `i` and `j`
count features, and `r` counts rows.
"""

import math

import numpy as np

from xsoilcnn._core.compute import kernel, summing_kernel
from xsoilcnn.mixtures.covariances import IDENTITY, estimate_covariances

BLOCK_ROWS = 256
# A variance below this share of its feature's is rounding error: the component has collapsed.
SINGULAR_SHARE = 1e-12
# A component whose posteriors sum to no more than this has vanished.
MIN_COMPONENT_COUNT = 1e-8
# A running product is moved into a sum of logarithms at this size, well before it would overflow.
MAX_PRODUCT = 1e250
# The Taylor series of exp, highest power first.
EXP_COEFFICIENTS = tuple(1 / math.factorial(power) for power in range(12, -1, -1))


@kernel
def iterate_em(
    data: np.ndarray,
    min_variances: np.ndarray,
    constraints: tuple[int, int, int],
    moments: tuple[np.ndarray, ...],
    parameters: tuple[np.ndarray, ...],
    tolerance: float,
    max_steps: int,
) -> float:
    """Run EM, M-step first. Return the log-likelihood, or NaN if the fit is singular.

    `moments` are the counts, means, scatter matrices and axes, which are updated so that another call carries on.
    `parameters` receives the weights, means and covariances that the log-likelihood belongs to.
    """
    counts, next_means, scatter, axes = moments
    weights, means, covariances = parameters
    n_components, n_features = means.shape
    is_diagonal = constraints[2] == IDENTITY
    whitening = np.empty((n_components, n_features + 1, n_features + 1))
    sums = np.empty((n_components, n_features + 1, n_features + 1))
    previous_loglik = np.inf
    step = 0
    while True:
        step += 1

        # The M-step.
        n_rows = 0.0
        for k in range(n_components):
            n_rows += counts[k]
        for k in range(n_components):
            if not counts[k] > MIN_COMPONENT_COUNT:
                return np.nan
            weights[k] = counts[k] / n_rows
            for i in range(n_features):
                means[k, i] = next_means[k, i]
        estimate_covariances(counts, scatter, constraints, axes, covariances)
        if not fill_whitening(weights, means, covariances, min_variances, whitening):
            return np.nan

        # The E-step. Its sums are about the present means, and are shifted to the next ones.
        loglik = _sum_moments(data, whitening, means, is_diagonal, sums)
        for k in range(n_components):
            counts[k] = sums[k, n_features, n_features]
            deviation_sums = sums[k, n_features]
            for i in range(n_features):
                next_means[k, i] += deviation_sums[i] / counts[k]
                for j in range(i if is_diagonal else 0, i + 1):
                    scatter[k, i, j] = sums[k, i, j] - deviation_sums[i] * deviation_sums[j] / counts[k]
                    scatter[k, j, i] = scatter[k, i, j]

        is_changing = abs(loglik - previous_loglik) >= tolerance * (1 + abs(loglik))
        if step >= max_steps or not is_changing:
            return loglik
        previous_loglik = loglik


@kernel
def classify(data: np.ndarray, whitening: np.ndarray, is_diagonal: bool) -> np.ndarray:
    """Run one E-step on all rows, and return an array of shape (n_components + 3, n_rows).

    It holds the posteriors, `log_peak` and `total` (see `_expect_block`), and last the likeliest component, which is
    NaN for a row with NaN.
    """
    n_components = len(whitening)
    n_features, n_rows = data.shape
    result = np.empty((n_components + 3, n_rows))
    block = np.empty((n_features, BLOCK_ROWS))
    posteriors = np.empty((n_components + 2, BLOCK_ROWS))
    for start in range(0, n_rows, BLOCK_ROWS):
        n_block_rows = _expect_block(data, start, whitening, is_diagonal, block, posteriors)
        for k in range(n_components + 2):
            destination = result[k, start:]
            for r in range(n_block_rows):
                destination[r] = posteriors[k, r]
        likeliest = result[n_components + 2, start:]
        for r in range(n_block_rows):
            likeliest[r] = np.nan
        for k in range(n_components - 1, -1, -1):
            for r in range(n_block_rows):
                # The likeliest component's term was exp(0), so its posterior is exactly 1 / total.
                is_likeliest = posteriors[k, r] == 1 / posteriors[n_components + 1, r]
                likeliest[r] = k if is_likeliest else likeliest[r]
    return result


@kernel
def fill_whitening(
    weights: np.ndarray, means: np.ndarray, covariances: np.ndarray, min_variances: np.ndarray, whitening: np.ndarray
) -> bool:
    """Fill `whitening` with what the E-step needs of each component. Return False if a covariance is singular.

    `whitening` has the shape (n_components, n_features + 1, n_features + 1). A feature's row holds that row of the
    inverse Cholesky factor, and last an offset: together they turn values into independent standard normal ones. The
    last corner holds the log of the component's weight and normalising constant.
    """
    n_components, n_features = means.shape
    cholesky = np.empty((n_features, n_features))
    for k in range(n_components):
        log_constant = math.log(weights[k]) - n_features / 2 * math.log(2 * math.pi)
        for i in range(n_features):
            # Row i of the Cholesky factor.
            for j in range(i + 1):
                remainder = covariances[k, i, j]
                for m in range(j):
                    remainder -= cholesky[i, m] * cholesky[j, m]
                if i == j and not remainder > min_variances[i] + SINGULAR_SHARE * covariances[k, i, i]:
                    return False
                cholesky[i, j] = math.sqrt(remainder) if i == j else remainder / cholesky[j, j]
            log_constant -= math.log(cholesky[i, i])

            # Row i of its inverse, and the offset.
            whitening[k, i, n_features] = 0.0
            for j in range(i + 1):
                remainder = 1.0 if i == j else 0.0
                for m in range(j, i):
                    remainder -= cholesky[i, m] * whitening[k, m, j]
                whitening[k, i, j] = remainder / cholesky[i, i]
                whitening[k, i, n_features] -= whitening[k, i, j] * means[k, j]
        whitening[k, n_features, n_features] = log_constant
    return True


@kernel
def _sum_moments(
    data: np.ndarray, whitening: np.ndarray, means: np.ndarray, is_diagonal: bool, sums: np.ndarray
) -> float:
    """Fill `sums` with each component's moments (see `_add_block_moments`), and return the log-likelihood."""
    n_components, n_features = means.shape
    block = np.empty((n_features, BLOCK_ROWS))
    posteriors = np.empty((n_components + 2, BLOCK_ROWS))
    scratch = np.empty((n_features + 1, BLOCK_ROWS))
    log_peak = posteriors[n_components]
    total = posteriors[n_components + 1]
    sums.fill(0.0)
    loglik = 0.0
    product = 1.0
    for start in range(0, data.shape[1], BLOCK_ROWS):
        n_rows = _expect_block(data, start, whitening, is_diagonal, block, posteriors)
        for k in range(n_components):
            _add_block_moments(block, n_rows, posteriors[k], means[k], is_diagonal, scratch, sums[k])
        for r in range(n_rows):
            # The totals are multiplied, so that one logarithm serves hundreds of rows.
            loglik += log_peak[r]
            product *= total[r]
            if product > MAX_PRODUCT:
                loglik += math.log(product)
                product = 1.0
    return loglik + math.log(product)


@kernel
def _expect_block(
    data: np.ndarray, start: int, whitening: np.ndarray, is_diagonal: bool, block: np.ndarray, posteriors: np.ndarray
) -> int:
    """Copy the rows from `start` into `block`, run the E-step on them, and return how many they are.

    `posteriors` has the shape (n_components + 2, BLOCK_ROWS). After the components' posteriors it gets `log_peak`, the
    largest of their weighted log-densities, and `total`. The mixture's density is exp(log_peak) × total.
    """
    n_components = len(whitening)
    n_features = len(data)
    n_rows = min(BLOCK_ROWS, data.shape[1] - start)
    for i in range(n_features):
        source = data[i, start:]
        for r in range(n_rows):
            block[i, r] = source[r]

    log_peak = posteriors[n_components]
    total = posteriors[n_components + 1]
    partial = total  # That row is free until the log-densities are known.
    for k in range(n_components):
        log_density = posteriors[k]
        log_constant = whitening[k, n_features, n_features]
        for r in range(n_rows):
            log_density[r] = log_constant
        for i in range(n_features):
            # The i-th whitened value is offset + Σ whitening[k, i, j] × feature j, over j ≤ i.
            offset = whitening[k, i, n_features]
            for r in range(n_rows):
                partial[r] = offset
            j = i if is_diagonal else 0
            while j + 4 <= i:  # Four features at a time save passes over the block.
                w0 = whitening[k, i, j]
                w1 = whitening[k, i, j + 1]
                w2 = whitening[k, i, j + 2]
                w3 = whitening[k, i, j + 3]
                for r in range(n_rows):
                    first_two = partial[r] + w0 * block[j, r] + w1 * block[j + 1, r]
                    partial[r] = first_two + w2 * block[j + 2, r] + w3 * block[j + 3, r]
                j += 4
            while j < i:
                weight = whitening[k, i, j]
                for r in range(n_rows):
                    partial[r] += weight * block[j, r]
                j += 1
            weight = whitening[k, i, i]
            for r in range(n_rows):
                whitened = partial[r] + weight * block[i, r]
                log_density[r] -= 0.5 * whitened * whitened
        for r in range(n_rows):
            log_peak[r] = log_density[r] if k == 0 or log_density[r] > log_peak[r] else log_peak[r]

    # A softmax turns the log-densities into posteriors, in place.
    for r in range(n_rows):
        total[r] = 0.0
    for k in range(n_components):
        posterior = posteriors[k]
        for r in range(n_rows):
            posterior[r] = _exp(posterior[r] - log_peak[r])
            total[r] += posterior[r]
    for k in range(n_components):
        posterior = posteriors[k]
        for r in range(n_rows):
            posterior[r] /= total[r]
    return n_rows


@kernel
def _exp(value: float) -> float:
    """Return exp of a value up to 0, to 13 digits, and 0 below 1e-28. Unlike the C library's, it vectorises."""
    clipped = -64.0 if value < -64 else value
    # exp(x) is exp(x / 256) squared eight times, and the series converges fast for so small a number.
    reduced = clipped / 256
    result = 0.0
    for coefficient in EXP_COEFFICIENTS:
        result = result * reduced + coefficient
    for _ in range(8):
        result *= result
    return 0.0 if value < -64 else result


@summing_kernel
def _add_block_moments(
    block: np.ndarray,
    n_rows: int,
    weights: np.ndarray,
    mean: np.ndarray,
    is_diagonal: bool,
    scratch: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add a block's weighted moments about `mean` to `sums`, of shape (n_features + 1, n_features + 1).

    Its lower triangle gets the products of the deviations. Its last row gets their sums, and then that of the weights.
    """
    n_features = len(block)
    weighted_deviations = scratch[n_features]
    weight_sum = 0.0
    for r in range(n_rows):
        weight_sum += weights[r]
    sums[n_features, n_features] += weight_sum

    for i in range(n_features):
        deviations = scratch[i]
        centre = mean[i]
        deviation_sum = 0.0
        square_sum = 0.0
        for r in range(n_rows):
            deviation = block[i, r] - centre
            deviations[r] = deviation
            weighted = weights[r] * deviation
            weighted_deviations[r] = weighted
            deviation_sum += weighted
            square_sum += weighted * deviation
        sums[n_features, i] += deviation_sum
        sums[i, i] += square_sum
        if not is_diagonal:
            for j in range(i):
                product_sum = 0.0
                for r in range(n_rows):
                    product_sum += weighted_deviations[r] * scratch[j, r]
                sums[i, j] += product_sum
