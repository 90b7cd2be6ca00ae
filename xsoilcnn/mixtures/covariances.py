"""The fourteen covariance families of Celeux and Govaert (1995), under mclust's names, and the M-step of each."""

import math
from collections.abc import Iterable

import numpy as np

from xsoilcnn._core.checks import as_names, require_known
from xsoilcnn._core.compute import kernel

# The covariance families of Celeux and Govaert (1995), under mclust's names.
#
# A component's covariance is volume × axes · shape · axesᵀ. A family's three letters say whether the volume, the shape
# and the axes are Equal between components, Variable, or the Identity.


FAMILIES = ("EII", "VII", "EEI", "VEI", "EVI", "VVI", "EEE", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV", "VVV")
UNIVARIATE = ("E", "V")
IDENTITY, EQUAL, VARIABLE = range(3)


def constraints(family: str) -> tuple[int, int, int]:
    """The volume, shape and axes as kernels take them."""
    volume, shape, axes = map("IEV".index, family.ljust(3, "I"))
    return volume, shape, axes


def count_parameters(family: str, components: int, features: int) -> int:
    """The free proportions, means and covariance terms.

    >>> count_parameters("VVV", 9, 8), count_parameters("E", 3, 1)
    (404, 6)
    """
    copies = {IDENTITY: 0, EQUAL: 1, VARIABLE: components}
    sizes = 1, features - 1, features * (features - 1) // 2
    covariances = sum(copies[rule] * size for rule, size in zip(constraints(family), sizes, strict=True))
    return components - 1 + components * features + covariances


def choose_families(families: str | Iterable[str] | None, rows: int, features: int) -> tuple[str, ...]:
    """The families to try. With one feature only the volume is left, so "VVI" means "V"."""
    if families is None:
        return UNIVARIATE if features == 1 else FAMILIES if rows > features else FAMILIES[:6]
    names = as_names(families)
    if not names:
        raise ValueError("families is empty. Name at least one, such as 'EEE', or pass None for all.")
    require_known(names, FAMILIES + UNIVARIATE * (features == 1), "covariance family")
    return tuple(dict.fromkeys(name[0] if features == 1 else name for name in names))


def same_model(family: str, components: int) -> str:
    """The family's simplest spelling: for one component, nothing can vary."""
    return family.replace("V", "E") if components == 1 else family


# The M-step: each family's most likely covariances, given the components' scatter matrices.
#
# All families take two steps. Plane rotations turn the scatter onto the family's axes, and the spread along those axes
# is shared out as volume and shape. The kernels are plain loops, which compile several times faster than array code.


INNER_TOLERANCE = 1e-11  # of the log-likelihood per row
MAX_ROUNDS = 200


@kernel
def estimate_covariances(
    counts: np.ndarray, scatter: np.ndarray, family: tuple[int, int, int], axes: np.ndarray, covariances: np.ndarray
) -> None:
    """Fill `covariances`. `axes`, (component, axis, feature), holds the last step's on entry and the new on return."""
    components, d, _ = scatter.shape
    volume, shape, orientation = family
    if volume == shape == orientation == VARIABLE:
        for k, i, j in np.ndindex(scatter.shape):
            covariances[k, i, j] = scatter[k, i, j] / counts[k]
        return
    turned, variances, pulls = np.empty_like(scatter), np.empty((components, d)), np.empty((components, d))
    for k in range(components):
        _project(scatter[k], axes[k], turned[k])
        for i in range(d):
            # Any rising pulls lead to the eigenvectors in order, which pairs them up where the shape is shared.
            pulls[k, i], variances[k, i] = i + 1.0, 1.0
        for _ in range(MAX_ROUNDS if orientation == VARIABLE else 0):
            if _sweep(turned[k : k + 1], axes[k : k + 1], pulls[k : k + 1]) < 1e-7:
                break
    previous = np.inf
    for _ in range(MAX_ROUNDS):
        misfit = _share_out(counts, turned, volume, shape, variances)
        if not previous - misfit > INNER_TOLERANCE:
            break
        previous = misfit
        if orientation == EQUAL:
            for k, i in np.ndindex(pulls.shape):
                pulls[k, i] = 1 / variances[k, i]
            _sweep(turned, axes, pulls)
    for k in range(components):
        for i in range(d):
            for j in range(d):
                total = 0.0
                for axis in range(d):
                    total += axes[k, axis, i] * variances[k, axis] * axes[k, axis, j]
                covariances[k, i, j] = total


@kernel
def _project(matrix: np.ndarray, axes: np.ndarray, turned: np.ndarray) -> None:
    d = len(matrix)
    half = np.empty(d)
    for a in range(d):
        for j in range(d):
            half[j] = 0.0
            for i in range(d):
                half[j] += axes[a, i] * matrix[j, i]
        for b in range(a + 1):
            total = 0.0
            for j in range(d):
                total += half[j] * axes[b, j]
            turned[a, b] = turned[b, a] = total


@kernel
def _sweep(turned: np.ndarray, axes: np.ndarray, pulls: np.ndarray) -> float:
    """Turn each pair of the components' shared axes to where Σ pull × spread is least. Returns the largest sine.

    That sum is a sinusoid of twice the angle, so each turn is exact, and the likelihood never falls.
    """
    d, largest = turned.shape[1], 0.0
    for i in range(d):
        for j in range(i + 1, d):
            along = across = size = 0.0
            for k in range(len(turned)):
                lever = pulls[k, j] - pulls[k, i]
                along += lever * (turned[k, i, i] - turned[k, j, j]) / 2
                across += lever * turned[k, i, j]
                size += abs(lever * (turned[k, i, i] + turned[k, j, j]))
            radius = math.sqrt(along**2 + across**2)
            cos, sin = (radius + along, across) if along >= 0 else (across, radius - along)
            if not abs(sin) > 1e-14 * size:
                continue
            norm = math.sqrt(cos**2 + sin**2)
            cos, sin = cos / norm, sin / norm
            largest = max(largest, abs(sin))
            for k in range(len(turned)):
                for m in range(d):
                    a, b = axes[k, i, m], axes[k, j, m]
                    axes[k, i, m], axes[k, j, m] = cos * a + sin * b, cos * b - sin * a
                    a, b = turned[k, i, m], turned[k, j, m]
                    turned[k, i, m], turned[k, j, m] = cos * a + sin * b, cos * b - sin * a
                for m in range(d):
                    a, b = turned[k, m, i], turned[k, m, j]
                    turned[k, m, i], turned[k, m, j] = cos * a + sin * b, cos * b - sin * a
    return largest


@kernel
def _share_out(counts: np.ndarray, turned: np.ndarray, volume: int, shape: int, variances: np.ndarray) -> float:
    """Update the `variances` along the axes: the shape given the volumes, then the volumes given the shape.

    Returns the mean log-determinant, which is all of the likelihood that still varies.
    """
    components, d = variances.shape
    for i in range(d):
        pooled = 0.0
        for k in range(components):
            # The shape is shared, so any one axis gives the volumes' ratios. The last one is replaced last.
            pooled += turned[k, i, i] / variances[k, d - 1]
        for k in range(components):
            variances[k, i] = 1.0 if shape == IDENTITY else pooled if shape == EQUAL else turned[k, i, i]
    spreads, rows, all_spread, misfit = np.empty(components), 0.0, 0.0, 0.0
    for k in range(components):
        logs = spread = 0.0
        for i in range(d):
            logs += math.log(variances[k, i])
        size = math.exp(logs / d)
        for i in range(d):
            variances[k, i] /= size
            spread += turned[k, i, i] / variances[k, i] / d
        spreads[k], rows, all_spread = spread, rows + counts[k], all_spread + spread
    for k in range(components):
        size = all_spread / rows if volume == EQUAL else spreads[k] / counts[k]
        misfit += counts[k] / rows * d * math.log(size)
        for i in range(d):
            variances[k, i] *= size
    return misfit
