"""Expectation and maximisation. Data are (feature, row), and are worked through in blocks that stay in the cache."""

import math

import numpy as np

from xsoilcnn._core.compute import kernel, summing_kernel
from xsoilcnn.mixtures.covariances import IDENTITY, estimate_covariances

BLOCK = 256
# A variance below this share of its feature's is rounding error: the component has collapsed.
SINGULAR = 1e-12
VANISHED = 1e-8  # rows
_TAYLOR = tuple(1 / math.factorial(power) for power in range(12, -1, -1))


@kernel
def whiten(
    weights: np.ndarray, means: np.ndarray, covariances: np.ndarray, floors: np.ndarray, terms: np.ndarray
) -> bool:
    """Fill `terms`, (component, feature + 1, feature + 1), for `expect`. False if a covariance is singular.

    Each feature's row holds the inverse Cholesky factor's, and last its offset. The corner holds the log of the
    component's weight and normalising constant.
    """
    components, d = means.shape
    lower = np.empty((d, d))
    for k in range(components):
        constant = math.log(weights[k]) - d / 2 * math.log(2 * math.pi)
        for i in range(d):
            for j in range(i + 1):
                rest = covariances[k, i, j]
                for m in range(j):
                    rest -= lower[i, m] * lower[j, m]
                if i == j and not rest > floors[i] + SINGULAR * covariances[k, i, i]:
                    return False
                lower[i, j] = math.sqrt(rest) if i == j else rest / lower[j, j]
            constant -= math.log(lower[i, i])
            terms[k, i, d] = 0.0
            for j in range(i + 1):
                rest = 1.0 if i == j else 0.0
                for m in range(j, i):
                    rest -= lower[i, m] * terms[k, m, j]
                terms[k, i, j] = rest / lower[i, i]
                terms[k, i, d] -= terms[k, i, j] * means[k, j]
        terms[k, d, d] = constant
    return True


@kernel
def expect(data: np.ndarray, start: int, terms: np.ndarray, diagonal: bool, x: np.ndarray, work: np.ndarray) -> int:
    """The E-step for the block of rows from `start`, which is copied into `x`. Returns how many rows it has.

    `work` gets a row of posteriors per component, then `peak` and `total`: the density is exp(peak) × total.
    """
    components, d, n = len(terms), len(data), min(BLOCK, data.shape[1] - start)
    for i in range(d):
        source = data[i, start:]
        for r in range(n):
            x[i, r] = source[r]
    peak, total = work[components], work[components + 1]
    for k in range(components):
        own, constant = work[k], terms[k, d, d]
        for r in range(n):
            own[r] = constant
        for i in range(d):
            offset, j = terms[k, i, d], i if diagonal else 0
            for r in range(n):
                total[r] = offset
            while j + 4 <= i:
                a, b, c, e = terms[k, i, j], terms[k, i, j + 1], terms[k, i, j + 2], terms[k, i, j + 3]
                for r in range(n):
                    total[r] = total[r] + a * x[j, r] + b * x[j + 1, r] + c * x[j + 2, r] + e * x[j + 3, r]
                j += 4
            while j < i:
                a = terms[k, i, j]
                for r in range(n):
                    total[r] += a * x[j, r]
                j += 1
            a = terms[k, i, i]
            for r in range(n):
                z = total[r] + a * x[i, r]
                own[r] -= 0.5 * z * z
        for r in range(n):
            peak[r] = own[r] if k == 0 or own[r] > peak[r] else peak[r]
    for r in range(n):
        total[r] = 0.0
    for k in range(components):
        own = work[k]
        for r in range(n):
            own[r] = _exp(own[r] - peak[r])
            total[r] += own[r]
    for k in range(components):
        own = work[k]
        for r in range(n):
            own[r] /= total[r]
    return n


@kernel
def _exp(value: float) -> float:
    """exp of a value up to 0, to 13 digits, and 0 below 1e-28. Unlike the C library's, it vectorises."""
    small, result = (-64.0 if value < -64 else value) / 256, 0.0
    for coefficient in _TAYLOR:
        result = result * small + coefficient
    for _ in range(8):
        result *= result
    return 0.0 if value < -64 else result


@summing_kernel
def _accumulate(
    x: np.ndarray, n: int, weights: np.ndarray, mean: np.ndarray, diagonal: bool, work: np.ndarray, sums: np.ndarray
) -> None:
    """Add a block's weighted moments about `mean` to `sums`: products, then a last row of sums and the weight."""
    d = len(x)
    weighted, total = work[d], 0.0
    for r in range(n):
        total += weights[r]
    sums[d, d] += total
    for i in range(d):
        own, centre, total, squares = work[i], mean[i], 0.0, 0.0
        for r in range(n):
            own[r] = deviation = x[i, r] - centre
            weighted[r] = term = weights[r] * deviation
            total, squares = total + term, squares + term * deviation
        sums[d, i] += total
        sums[i, i] += squares
        for j in range(0 if diagonal else i):
            total = 0.0
            for r in range(n):
                total += weighted[r] * work[j, r]
            sums[i, j] += total


@kernel
def iterate(
    data: np.ndarray,
    floors: np.ndarray,
    family: tuple[int, int, int],
    moments: tuple[np.ndarray, ...],
    parameters: tuple[np.ndarray, ...],
    tolerance: float,
    max_steps: int,
) -> float:
    """Run EM, M-step first. Returns the log-likelihood, or NaN if the fit is singular.

    `moments` are the counts, means, scatter matrices and axes, which are updated so that another call carries on.
    `parameters` receives the weights, means and covariances that the log-likelihood belongs to.
    """
    (counts, centres, scatter, axes), (weights, means, covariances) = moments, parameters
    (components, d), diagonal = means.shape, family[2] == IDENTITY
    terms, sums = np.empty((components, d + 1, d + 1)), np.empty((components, d + 1, d + 1))
    x, posterior, work = np.empty((d, BLOCK)), np.empty((components + 2, BLOCK)), np.empty((d + 1, BLOCK))
    previous, step = np.inf, 0
    while True:
        step, rows = step + 1, 0.0
        for k in range(components):
            rows += counts[k]
        for k in range(components):
            if not counts[k] > VANISHED:
                return np.nan
            weights[k] = counts[k] / rows
            for i in range(d):
                means[k, i] = centres[k, i]
        estimate_covariances(counts, scatter, family, axes, covariances)
        if not whiten(weights, means, covariances, floors, terms):
            return np.nan
        sums.fill(0.0)
        loglik, product = 0.0, 1.0
        for start in range(0, data.shape[1], BLOCK):
            n = expect(data, start, terms, diagonal, x, posterior)
            for k in range(components):
                _accumulate(x, n, posterior[k], means[k], diagonal, work, sums[k])
            for r in range(n):
                # One logarithm serves hundreds of rows.
                loglik, product = loglik + posterior[components, r], product * posterior[components + 1, r]
                if product > 1e250:
                    loglik, product = loglik + math.log(product), 1.0
        loglik += math.log(product)
        for k in range(components):
            counts[k] = sums[k, d, d]
            for i in range(d):
                centres[k, i] += sums[k, d, i] / counts[k]
                for j in range(i if diagonal else 0, i + 1):
                    scatter[k, i, j] = scatter[k, j, i] = sums[k, i, j] - sums[k, d, i] * sums[k, d, j] / counts[k]
        if step >= max_steps or not abs(loglik - previous) >= tolerance * (1 + abs(loglik)):
            return loglik
        previous = loglik


@kernel
def classify(data: np.ndarray, terms: np.ndarray, diagonal: bool) -> np.ndarray:
    """Per row of the data, a column of: the posteriors, `peak` and `total`, and the likeliest component."""
    components = len(terms)
    result = np.empty((components + 3, data.shape[1]))
    x, work = np.empty((len(data), BLOCK)), np.empty((components + 2, BLOCK))
    for start in range(0, data.shape[1], BLOCK):
        n = expect(data, start, terms, diagonal, x, work)
        best = result[components + 2, start:]
        for k in range(components + 2):
            target = result[k, start:]
            for r in range(n):
                target[r] = work[k, r]
        for r in range(n):
            best[r] = np.nan
        for k in range(components - 1, -1, -1):
            for r in range(n):
                # The likeliest component's term was exp(0).
                best[r] = k if work[k, r] == 1 / work[components + 1, r] else best[r]
    return result
