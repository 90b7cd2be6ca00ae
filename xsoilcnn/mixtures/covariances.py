"""The fourteen covariance families of Celeux and Govaert (1995), under mclust's names, and the M-step of each.

A component's covariance is volume × axes · shape · axesᵀ. A family's three letters say whether the volume, the shape
and the orientation of the axes are Equal between components, Variable, or the Identity.

The M-step finds a family's most likely covariances from the components' scatter matrices, in two stages. Plane
rotations turn the scatter onto the family's axes. The spread along those axes is then split into volume and shape.
The kernels are plain loops, which compile several times faster than array code.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from xsoilcnn._core.checks import as_names, require_known
from xsoilcnn._core.compute import kernel

DIAGONAL_FAMILIES = ("EII", "VII", "EEI", "VEI", "EVI", "VVI")
FAMILIES = (*DIAGONAL_FAMILIES, "EEE", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV", "VVV")
UNIVARIATE_FAMILIES = ("E", "V")

# The kernels take a family's letters as these numbers.
IDENTITY = 0
EQUAL = 1
VARIABLE = 2

# The M-step iterates until the log-likelihood per row gains less than this.
INNER_TOLERANCE = 1e-11
# A component's axes have settled when no rotation has a larger sine.
SETTLED_SINE = 1e-7
MAX_INNER_ROUNDS = 200


class Constraints(NamedTuple):
    """A family's three letters, each as `IDENTITY`, `EQUAL` or `VARIABLE`."""

    volume: int
    shape: int
    orientation: int

    @classmethod
    def from_family(cls, family: str) -> "Constraints":
        """Read a family's name. That of one feature has only the letter of the volume."""
        codes = {"I": IDENTITY, "E": EQUAL, "V": VARIABLE}
        return cls(*(codes[letter] for letter in family.ljust(3, "I")))

    @property
    def is_diagonal(self) -> bool:
        """Whether the components' axes are the features themselves."""
        return self.orientation == IDENTITY


def count_parameters(family: str, n_components: int, n_features: int) -> int:
    """Count a mixture's free weights, means and covariance terms.

    >>> count_parameters("VVV", 9, 8), count_parameters("E", 3, 1)
    (404, 6)
    """
    constraints = Constraints.from_family(family)
    n_copies = {IDENTITY: 0, EQUAL: 1, VARIABLE: n_components}
    n_weights = n_components - 1
    n_means = n_components * n_features
    n_volumes = n_copies[constraints.volume]
    n_shape_terms = n_copies[constraints.shape] * (n_features - 1)
    n_angles = n_copies[constraints.orientation] * (n_features * (n_features - 1) // 2)
    return n_weights + n_means + n_volumes + n_shape_terms + n_angles


def choose_families(families: str | Iterable[str] | None, n_rows: int, n_features: int) -> tuple[str, ...]:
    """Return the families to try: those asked for, or else all that suit the size of the data.

    With one feature only the volume is left, so "VVI" means "V".
    """
    if families is None:
        if n_features == 1:
            return UNIVARIATE_FAMILIES
        return FAMILIES if n_rows > n_features else DIAGONAL_FAMILIES

    names = as_names(families)
    if not names:
        raise ValueError("families is empty. Name at least one, such as 'EEE', or pass None for all.")
    known = FAMILIES + UNIVARIATE_FAMILIES if n_features == 1 else FAMILIES
    require_known(names, known, "covariance family")
    if n_features == 1:
        names = tuple(name[0] for name in names)
    return tuple(dict.fromkeys(names))


def canonical_family(family: str, n_components: int) -> str:
    """Return the simplest family that is the same model. With one component, nothing can vary."""
    return family.replace("V", "E") if n_components == 1 else family


@kernel
def estimate_covariances(
    counts: np.ndarray,
    scatter: np.ndarray,
    constraints: tuple[int, int, int],
    axes: np.ndarray,
    covariances: np.ndarray,
) -> None:
    """Fill `covariances` with the most likely ones that obey the `constraints`.

    Parameters
    ----------
    counts : ndarray of shape (n_components,)
        Each component's sum of posteriors.
    scatter : ndarray of shape (n_components, n_features, n_features)
        The weighted sums of products about each component's mean.
    constraints : tuple of int
        The fields of `Constraints`.
    axes : ndarray of shape (n_components, n_features, n_features)
        An axis per row. It holds the last step's axes on entry, and the new ones on return.
    covariances : ndarray of shape (n_components, n_features, n_features)
        Receives the result.
    """
    n_components, n_features, _ = scatter.shape
    volume, shape, orientation = constraints
    if volume == shape == orientation == VARIABLE:
        for k, i, j in np.ndindex(scatter.shape):
            covariances[k, i, j] = scatter[k, i, j] / counts[k]
        return

    rotated = np.empty_like(scatter)
    variances = np.empty((n_components, n_features))
    axis_weights = np.empty((n_components, n_features))
    for k in range(n_components):
        _project(scatter[k], axes[k], rotated[k])
        for i in range(n_features):
            # Any rising weights lead to the eigenvectors in order, which pairs them up where the shape is shared.
            axis_weights[k, i] = i + 1.0
            variances[k, i] = 1.0
        if orientation == VARIABLE:
            for _ in range(MAX_INNER_ROUNDS):
                if _rotate_axes(rotated[k : k + 1], axes[k : k + 1], axis_weights[k : k + 1]) < SETTLED_SINE:
                    break

    previous_log_det = np.inf
    for _ in range(MAX_INNER_ROUNDS):
        log_det = _update_variances(counts, rotated, volume, shape, variances)
        if not previous_log_det - log_det > INNER_TOLERANCE:  # NaN stops it too.
            break
        previous_log_det = log_det
        if orientation == EQUAL:
            for k, i in np.ndindex(axis_weights.shape):
                axis_weights[k, i] = 1 / variances[k, i]
            _rotate_axes(rotated, axes, axis_weights)

    # covariance = axesᵀ · diag(variances) · axes
    for k in range(n_components):
        for i in range(n_features):
            for j in range(n_features):
                total = 0.0
                for axis in range(n_features):
                    total += axes[k, axis, i] * variances[k, axis] * axes[k, axis, j]
                covariances[k, i, j] = total


@kernel
def _project(matrix: np.ndarray, axes: np.ndarray, rotated: np.ndarray) -> None:
    """Fill `rotated` with axes · matrix · axesᵀ, for a symmetric `matrix`."""
    n_features = len(matrix)
    axis_times_matrix = np.empty(n_features)
    for row in range(n_features):
        for j in range(n_features):
            axis_times_matrix[j] = 0.0
            for i in range(n_features):
                axis_times_matrix[j] += axes[row, i] * matrix[j, i]
        for column in range(row + 1):
            total = 0.0
            for j in range(n_features):
                total += axis_times_matrix[j] * axes[column, j]
            rotated[row, column] = total
            rotated[column, row] = total


@kernel
def _rotate_axes(rotated: np.ndarray, axes: np.ndarray, axis_weights: np.ndarray) -> float:
    """Rotate each pair of the components' shared axes once, and return the largest sine of a rotation.

    Each pair is turned to where Σ weight × (scatter along the axis) is least. That sum is a sinusoid of twice the
    angle, so each rotation is exact, and the likelihood never falls. `rotated`, the scatter in terms of the `axes`,
    is updated with them.
    """
    n_components, n_features, _ = rotated.shape
    largest_sine = 0.0
    for i in range(n_features):
        for j in range(i + 1, n_features):
            # The sinusoid's two coefficients, and the size against which rounding error is judged.
            cos_term = 0.0
            sin_term = 0.0
            magnitude = 0.0
            for k in range(n_components):
                weight_gap = axis_weights[k, j] - axis_weights[k, i]
                cos_term += weight_gap * (rotated[k, i, i] - rotated[k, j, j]) / 2
                sin_term += weight_gap * rotated[k, i, j]
                magnitude += abs(weight_gap * (rotated[k, i, i] + rotated[k, j, j]))

            # Halve the angle, by whichever formula does not cancel.
            amplitude = math.sqrt(cos_term**2 + sin_term**2)
            if cos_term >= 0:
                cos = amplitude + cos_term
                sin = sin_term
            else:
                cos = sin_term
                sin = amplitude - cos_term
            if not abs(sin) > 1e-14 * magnitude:
                continue
            norm = math.sqrt(cos**2 + sin**2)
            cos /= norm
            sin /= norm
            largest_sine = max(largest_sine, abs(sin))

            for k in range(n_components):
                for m in range(n_features):
                    axes[k, i, m], axes[k, j, m] = _rotate(axes[k, i, m], axes[k, j, m], cos, sin)
                    rotated[k, i, m], rotated[k, j, m] = _rotate(rotated[k, i, m], rotated[k, j, m], cos, sin)
                for m in range(n_features):
                    rotated[k, m, i], rotated[k, m, j] = _rotate(rotated[k, m, i], rotated[k, m, j], cos, sin)
    return largest_sine


@kernel
def _rotate(x: float, y: float, cos: float, sin: float) -> tuple[float, float]:
    """Return a point's coordinates along axes that are turned by an angle."""
    return cos * x + sin * y, cos * y - sin * x


@kernel
def _update_variances(counts: np.ndarray, rotated: np.ndarray, volume: int, shape: int, variances: np.ndarray) -> float:
    """Update the `variances` along the axes: the shapes given the volumes, then the volumes given the shapes.

    Return the mean log-determinant of the covariances, which is all of the likelihood that still varies.
    """
    n_components, n_features = variances.shape

    # The shapes, at any scale.
    for i in range(n_features):
        pooled = 0.0
        for k in range(n_components):
            # With a shared shape, any one axis gives the volumes' ratios. The last axis is overwritten last.
            pooled += rotated[k, i, i] / variances[k, n_features - 1]
        for k in range(n_components):
            if shape == IDENTITY:
                variances[k, i] = 1.0
            elif shape == EQUAL:
                variances[k, i] = pooled
            else:
                variances[k, i] = rotated[k, i, i]

    # Scale each shape to a determinant of 1, and measure the component's scatter against it.
    spreads = np.empty(n_components)
    n_rows = 0.0
    total_spread = 0.0
    for k in range(n_components):
        log_sum = 0.0
        for i in range(n_features):
            log_sum += math.log(variances[k, i])
        geometric_mean = math.exp(log_sum / n_features)
        spread = 0.0
        for i in range(n_features):
            variances[k, i] /= geometric_mean
            spread += rotated[k, i, i] / variances[k, i] / n_features
        spreads[k] = spread
        n_rows += counts[k]
        total_spread += spread

    # The volumes.
    mean_log_det = 0.0
    for k in range(n_components):
        component_volume = total_spread / n_rows if volume == EQUAL else spreads[k] / counts[k]
        mean_log_det += counts[k] / n_rows * n_features * math.log(component_volume)
        for i in range(n_features):
            variances[k, i] *= component_volume
    return mean_log_det
