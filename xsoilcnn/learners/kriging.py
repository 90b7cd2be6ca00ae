"""Local kriging of residuals, with a covariance that is fitted by likelihood.

Both the likelihood and the prediction condition a place on its few nearest neighbours, so their cost for each place
does not grow with the survey. The likelihood is that of Vecchia (1988): places come in a random order, and each is
conditioned on the nearest of those before it.

Places are points of shape (n, 3), between which straight lines are distances.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.spatial import KDTree

from xsoilcnn._core.compute import kernel
from xsoilcnn.geo.geodesy import Space

# More neighbours than these changed the RMSE by under 0.3%, on simulated fields and on six surveys.
N_NEIGHBOURS = 20
N_EARLIER_NEIGHBOURS = 15
# The likelihood of four parameters needs no more places than this. Each is still conditioned on all earlier ones.
MAX_LIKELIHOOD_PLACES = 3000
# Under this many places, a covariance cannot be told from noise.
MIN_PLACES = 12
# The centre of the weak prior on the logarithms of the parameters: the short sill and range, then the long ones. Sills
# are in nuggets, and ranges in standard distances of the places from their centre.
PRIOR_MEAN = np.log([0.5, 0.05, 0.3, 0.5])
PRIOR_VARIANCE = 4.0
# The parameters stay within this many natural logarithms of the prior's centre, so that systems are well conditioned.
MAX_LOG_DEPARTURE = 7.0
# Residuals are kriged only if the covariance raises their log likelihood by more than this.
MIN_LIKELIHOOD_GAIN = 1.0
# Systems are solved this many at a time, side by side, so that the arithmetic uses vector instructions.
SYSTEMS_PER_BATCH = 32
PLACES_PER_QUERY = 2**15


class Covariance(NamedTuple):
    """A nugget, and two nested structures that are nearly exponential. Sills are variances."""

    nugget: float
    short_sill: float
    short_range: float
    long_sill: float
    long_range: float


class SpatialFit(NamedTuple):
    """A fitted covariance, the mean that it implies, and its gain in log likelihood over independent values."""

    covariance: Covariance
    mean: float
    likelihood_gain: float


def as_places(coordinates: np.ndarray, on_sphere: bool) -> np.ndarray:
    """Convert x and y to places."""
    if on_sphere:
        return Space.on_sphere(*coordinates.T)
    return np.pad(np.asarray(coordinates, np.float64), [(0, 0), (0, 1)])


class Survey:
    """The distinct places of some rows. Rows at one place, such as depths or dates, count through their mean.

    Attributes
    ----------
    places : ndarray of shape (n_places, 3)
        The distinct places, in a random order that depends on nothing else.
    place_of_row : ndarray of shape (n_samples,)
        Each row's position in `places`.
    """

    def __init__(self, row_places: np.ndarray) -> None:
        distinct, sorted_place_of_row = np.unique(row_places, axis=0, return_inverse=True)
        order = np.random.default_rng(0).permutation(len(distinct))
        self.places = distinct[order]
        self.place_of_row = np.argsort(order)[sorted_place_of_row.ravel()]
        self._counts = np.bincount(self.place_of_row)

    def place_means(self, values: np.ndarray) -> np.ndarray:
        """Average `values` of shape (n_samples, n_columns) over the rows of each place."""
        sums = np.zeros((len(self.places), values.shape[1]))
        np.add.at(sums, self.place_of_row, values)
        return sums / self._counts[:, None]

    def fit_covariance(self, residuals: np.ndarray) -> SpatialFit | None:
        """Fit a covariance to the places' mean `residuals`, or return None if they show no spatial correlation."""
        values = self.place_means(residuals[:, None])[:, 0]
        if len(values) < MIN_PLACES or not values.std() > 0:
            return None
        likelihood = _Likelihood(self.places, self._earlier_neighbours, values)
        bounds = [(-MAX_LOG_DEPARTURE, MAX_LOG_DEPARTURE)] * len(PRIOR_MEAN)
        options = {"maxiter": 20, "eps": 1e-5, "ftol": 1e-4}
        best = minimize(likelihood.loss, np.zeros(len(PRIOR_MEAN)), method="L-BFGS-B", bounds=bounds, options=options)
        fit = likelihood.fit_at(best.x)
        return fit if fit.likelihood_gain > MIN_LIKELIHOOD_GAIN else None

    def predict_from_earlier(self, values: np.ndarray, covariance: Covariance) -> tuple[np.ndarray, np.ndarray]:
        """Krige each row's columns of `values` from the places before its own.

        The first places are far from those before them and the last ones near, so the errors show how well kriging
        does at all the distances of a map.

        Returns
        -------
        kriged : ndarray of shape (n_samples, n_columns)
            The predictions.
        variance : ndarray of shape (n_samples,)
            The variance of their errors.
        """
        neighbours = self._earlier_neighbours
        weights, variance = kriging_weights(self.places, neighbours, neighbours >= 0, self.places, covariance)
        kriged = _weighted_sums(weights, neighbours, self.place_means(values))
        return kriged[self.place_of_row], variance[self.place_of_row]

    def whiten(self, values: np.ndarray, residuals: np.ndarray, covariance: Covariance) -> np.ndarray:
        """Transform the columns of `values` so that `residuals` would be independent, with a variance of 1.

        Least squares on the result is generalised least squares.
        """
        kriged, variance = self.predict_from_earlier(values, covariance)
        means = self.place_means(values)[self.place_of_row]
        # The rows of a place share one mean, which must count once.
        whitened = (means - kriged) / np.sqrt(variance * self._counts[self.place_of_row])[:, None]
        n_repeats = len(values) - len(self.places)
        if n_repeats:
            deviations = residuals - self.place_means(residuals[:, None])[self.place_of_row, 0]
            # The nugget counts as one more repeat, since a few equal repeats would imply no noise at all.
            variance_within = (np.square(deviations).sum() + covariance.nugget) / (n_repeats + 1)
            whitened += (values - means) / np.sqrt(variance_within)
        return whitened

    @cached_property
    def _earlier_neighbours(self) -> np.ndarray:
        """For each place, the positions of the nearest places before it, with -1 where there are too few."""
        neighbours = np.full((len(self.places), N_EARLIER_NEIGHBOURS), -1)
        start = 1
        # Each pass doubles the places that are done. Over half of those searched come earlier than any in the pass.
        while start < len(self.places):
            stop = min(2 * start, len(self.places))
            n_candidates = min(3 * N_EARLIER_NEIGHBOURS, stop)
            _, candidates = KDTree(self.places[:stop]).query(self.places[start:stop], n_candidates)
            is_later = candidates >= np.arange(start, stop)[:, None]
            earlier_first = np.argsort(is_later, axis=1, kind="stable")[:, :N_EARLIER_NEIGHBOURS]
            nearest = np.take_along_axis(np.where(is_later, -1, candidates), earlier_first, axis=1)
            neighbours[start:stop, : nearest.shape[1]] = nearest
            start = stop
        return neighbours


class _Likelihood:
    """The likelihood of values with an unknown mean and variance, as a function of the other four parameters."""

    def __init__(self, places: np.ndarray, earlier_neighbours: np.ndarray, values: np.ndarray) -> None:
        # The first places tell the long range, and the last ones the short range.
        n_terms = min(len(places), MAX_LIKELIHOOD_PLACES)
        n_first = n_terms // 5
        self._terms = np.append(
            np.arange(n_first), np.linspace(n_first, len(places) - 1, n_terms - n_first).astype(int)
        )
        self._places = places
        self._neighbours = earlier_neighbours[self._terms]
        self._values_and_ones = np.column_stack([values, np.ones(len(values))])
        self._standard_distance = float(np.sqrt(places.var(axis=0).sum()))

    def loss(self, departures: np.ndarray) -> float:
        """Return the negative log posterior, for `departures` of the parameters' logarithms from `PRIOR_MEAN`."""
        return np.square(departures).sum() / (2 * PRIOR_VARIANCE) - self.fit_at(departures).likelihood_gain

    def fit_at(self, departures: np.ndarray) -> SpatialFit:
        """Return the best mean and variance for the other parameters, with the gain in restricted likelihood."""
        short_sill, short_range, long_sill, long_range = np.exp(PRIOR_MEAN + departures)
        short_range *= self._standard_distance
        long_range *= self._standard_distance
        in_nuggets = Covariance(1.0, short_sill, short_range, long_sill, long_range)
        neighbours = self._neighbours
        targets = self._places[self._terms]
        weights, variance = kriging_weights(self._places, neighbours, neighbours >= 0, targets, in_nuggets)
        observed = self._values_and_ones[self._terms]
        errors = observed - _weighted_sums(weights, neighbours, self._values_and_ones)
        values, ones = errors.T / np.sqrt(variance)

        n_terms = len(values)
        precision_of_mean = np.square(ones).sum()
        mean = (values * ones).sum() / precision_of_mean
        nugget = np.square(values - mean * ones).mean()
        deviance = (n_terms - 1) * np.log(nugget) + np.log(variance).sum() + np.log(precision_of_mean)
        independent_deviance = (n_terms - 1) * np.log(observed[:, 0].var()) + np.log(n_terms)
        covariance = Covariance(nugget, short_sill * nugget, short_range, long_sill * nugget, long_range)
        return SpatialFit(covariance, mean, (independent_deviance - deviance) / 2)


class Neighbourhoods:
    """Some places' nearest data, from which any residuals at those data can be kriged.

    A neighbour's influence fades to nothing as it leaves the neighbourhood, so the surface has no steps where
    neighbours change.
    """

    def __init__(self, data: KDTree, places: np.ndarray) -> None:
        self._data_places = data.data
        self._places = places
        if data.n <= N_NEIGHBOURS:
            self._neighbours = np.tile(np.arange(data.n), (len(places), 1))
            self._influence = np.ones(self._neighbours.shape)
            return
        distances, neighbours = data.query(places, N_NEIGHBOURS + 1)
        margins = distances[:, -1:] - distances[:, :-1]
        # Influence is full within the inner two thirds of the ring from the nearest neighbour to the first left out.
        fading_width = np.maximum(margins[:, :1] / 3, np.finfo(float).tiny)
        self._neighbours = np.ascontiguousarray(neighbours[:, :-1])
        self._influence = np.minimum(margins, fading_width) / fading_width

    def krige(self, residuals: np.ndarray, covariance: Covariance) -> np.ndarray:
        """Return the simple kriging of `residuals`, which have a mean of 0, at the places."""
        weights, _ = kriging_weights(self._data_places, self._neighbours, self._influence, self._places, covariance)
        return _weighted_sums(weights, self._neighbours, residuals[:, None])[:, 0]


class KrigedResiduals(NamedTuple):
    """What a stack stores of one target's kriging.

    Attributes
    ----------
    places : ndarray of shape (n_places, 3)
        Where the target was measured.
    residuals : ndarray of shape (n_places,)
        The mean held-out residual at each place, less `mean`.
    mean : ndarray of shape (1,)
        The residual that is expected far from all places.
    covariance : ndarray of shape (5,)
        The fields of a `Covariance`.
    """

    places: np.ndarray
    residuals: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray

    @classmethod
    def from_fit(cls, survey: Survey, residuals: np.ndarray, fit: SpatialFit) -> "KrigedResiduals":
        """Keep the `residuals` of a survey's rows, with the covariance that was fitted to them."""
        at_places = survey.place_means(residuals[:, None])[:, 0] - fit.mean
        return cls(survey.places, at_places, np.array([fit.mean]), np.array(fit.covariance))

    def check(self) -> None:
        """Refuse arrays that do not fit together. They may come from a file, and the kernels check no index."""
        shapes = [values.shape for values in self]
        if shapes != [(self.residuals.size, 3), (self.residuals.size,), (1,), (5,)]:
            raise ValueError("The kriged residuals' arrays do not fit together. Save the model again.")


class Kriging:
    """Several sets of kriged residuals, such as those of all seeds and targets. Sets at the same places share work."""

    def __init__(self, residual_sets: list[KrigedResiduals]) -> None:
        self._residual_sets = residual_sets
        sets_by_places: dict[bytes, list[int]] = {}
        for position, residual_set in enumerate(residual_sets):
            residual_set.check()
            sets_by_places.setdefault(residual_set.places.tobytes(), []).append(position)
        self._searches = [(KDTree(residual_sets[sets[0]].places), sets) for sets in sets_by_places.values()]

    def at(self, places: np.ndarray) -> np.ndarray:
        """Return each set's surface at `places`, with shape (n_sets, n_places). It is 0 at a place that is unknown."""
        surfaces = np.zeros((len(self._residual_sets), len(places)), np.float32)
        known = np.flatnonzero(np.isfinite(places).all(axis=1))
        for start in range(0, len(known), PLACES_PER_QUERY):
            batch = known[start : start + PLACES_PER_QUERY]
            for data, positions in self._searches:
                neighbourhoods = Neighbourhoods(data, places[batch])
                for position in positions:
                    _, residuals, mean, covariance = self._residual_sets[position]
                    surfaces[position, batch] = mean + neighbourhoods.krige(residuals, Covariance(*covariance))
        return surfaces


def kriging_weights(
    places: np.ndarray, neighbours: np.ndarray, influence: np.ndarray, targets: np.ndarray, covariance: Covariance
) -> tuple[np.ndarray, np.ndarray]:
    """Solve a simple kriging system for each of `targets`.

    Parameters
    ----------
    neighbours : ndarray of shape (n_targets, n_neighbours)
        Positions in `places`.
    influence : ndarray of shape (n_targets, n_neighbours)
        From 1 down to 0, which leaves the neighbour out. It multiplies the neighbour's correlations with other places.

    Returns
    -------
    weights : ndarray of shape (n_targets, n_neighbours)
        The neighbours' weights.
    variance : ndarray of shape (n_targets,)
        The variance of a new measurement at each target, given its neighbours.
    """
    return _solve_systems(places, neighbours, influence.astype(np.float64), targets, np.array(covariance, np.float64))


@kernel
def _correlation(lag: float) -> float:
    """Return (1 + lag / 16) ** -16, which is near exp(-lag), valid in any dimension, and far quicker to compute."""
    value = 16 / (16 + lag)
    value *= value
    value *= value
    value *= value
    return value * value


@kernel
def _solve_systems(
    places: np.ndarray, neighbours: np.ndarray, influence: np.ndarray, targets: np.ndarray, covariance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Do the work of `kriging_weights`. The last axis of each scratch array runs over a batch of targets."""
    n_targets, n_neighbours = neighbours.shape
    weights = np.empty((n_targets, n_neighbours))
    variance = np.empty(n_targets)
    # The target comes after its neighbours, so the last row of the factor holds its covariances, solved once.
    points = np.empty((n_neighbours + 1, 3, SYSTEMS_PER_BATCH))
    scales = np.ones((n_neighbours + 1, SYSTEMS_PER_BATCH))
    factor = np.empty((n_neighbours + 1, n_neighbours + 1, SYSTEMS_PER_BATCH))
    for start in range(0, n_targets, SYSTEMS_PER_BATCH):
        for lane in range(SYSTEMS_PER_BATCH):
            # The last batch is filled up with copies of the last target.
            target = min(start + lane, n_targets - 1)
            for i in range(n_neighbours):
                scales[i, lane] = influence[target, i]
                for axis in range(3):
                    points[i, axis, lane] = places[neighbours[target, i], axis]
            for axis in range(3):
                points[n_neighbours, axis, lane] = targets[target, axis]
        _factorise(points, scales, covariance, factor)
        _substitute_backwards(factor)
        for lane in range(min(SYSTEMS_PER_BATCH, n_targets - start)):
            variance[start + lane] = factor[n_neighbours, n_neighbours, lane] ** -2
            for i in range(n_neighbours):
                weights[start + lane, i] = factor[n_neighbours, i, lane] * scales[i, lane]
    return weights, variance


@kernel
def _factorise(points: np.ndarray, scales: np.ndarray, covariance: np.ndarray, factor: np.ndarray) -> None:
    """Fill `factor` with the Cholesky factors of the points' covariances, with reciprocals on the diagonal.

    The covariance of two points is multiplied by both their `scales`. Variances are left as they are.
    """
    nugget, short_sill, short_range, long_sill, long_range = covariance
    short_rate = 1 / short_range
    long_rate = 1 / long_range
    remainder = np.empty(SYSTEMS_PER_BATCH)
    for i in range(len(points)):
        for j in range(i):
            for lane in range(SYSTEMS_PER_BATCH):
                dx = points[i, 0, lane] - points[j, 0, lane]
                dy = points[i, 1, lane] - points[j, 1, lane]
                dz = points[i, 2, lane] - points[j, 2, lane]
                distance = np.sqrt(dx * dx + dy * dy + dz * dz)
                value = short_sill * _correlation(distance * short_rate) + long_sill * _correlation(
                    distance * long_rate
                )
                remainder[lane] = value * scales[i, lane] * scales[j, lane]
            for k in range(j):
                for lane in range(SYSTEMS_PER_BATCH):
                    remainder[lane] -= factor[i, k, lane] * factor[j, k, lane]
            for lane in range(SYSTEMS_PER_BATCH):
                remainder[lane] *= factor[j, j, lane]
            for lane in range(SYSTEMS_PER_BATCH):
                factor[i, j, lane] = remainder[lane]
        remainder[:] = nugget + short_sill + long_sill
        for k in range(i):
            for lane in range(SYSTEMS_PER_BATCH):
                remainder[lane] -= factor[i, k, lane] ** 2
        for lane in range(SYSTEMS_PER_BATCH):
            factor[i, i, lane] = 1 / np.sqrt(remainder[lane])


@kernel
def _substitute_backwards(factor: np.ndarray) -> None:
    """Turn the last row of each factor, in place, into the weights of the other points."""
    last = len(factor) - 1
    remainder = np.empty(SYSTEMS_PER_BATCH)
    for i in range(last - 1, -1, -1):
        for lane in range(SYSTEMS_PER_BATCH):
            remainder[lane] = factor[last, i, lane]
        for k in range(i + 1, last):
            for lane in range(SYSTEMS_PER_BATCH):
                remainder[lane] -= factor[k, i, lane] * factor[last, k, lane]
        for lane in range(SYSTEMS_PER_BATCH):
            factor[last, i, lane] = remainder[lane] * factor[i, i, lane]


@kernel
def _weighted_sums(weights: np.ndarray, neighbours: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return, for each row of `weights`, the weighted sum of its `neighbours`' rows of `values`."""
    sums = np.zeros((len(weights), values.shape[1]))
    for row in range(len(weights)):
        for i in range(weights.shape[1]):
            weight = weights[row, i]
            neighbour = values[neighbours[row, i]]
            for column in range(values.shape[1]):
                sums[row, column] += weight * neighbour[column]
    return sums
