"""A check that a cube is the one that the model was trained on.

Before any tile is mapped, a few training profiles are read from the cube again. They must have the predictor values
and get the predictions that the model stored for them.
"""

import logging
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from affine import Affine
from pyproj import CRS

from xsoilcnn._core.checks import join_names
from xsoilcnn._core.compute import Hardware
from xsoilcnn.bands.band_set import Band, BandSet
from xsoilcnn.bands.catalogue import model_bands
from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.predictors import find_missing
from xsoilcnn.cube.tiles import centre_cells
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.geo.grid import Grid, GridSlice, transformer
from xsoilcnn.mapping.tile import predict_tile

logger = logging.getLogger(__name__)

MAX_PROFILES = 9
# In standard deviations of the target and of a predictor: above rounding and packing, far below a wrong layer.
PREDICTION_TOLERANCE_SD = 0.01
PREDICTOR_TOLERANCE_SD = 0.01
# A cell whose centre is further than this from that of a training cell belongs to another grid.
CENTRE_TOLERANCE_CELLS = 0.05


@dataclass(frozen=True)
class SkippedProbe:
    """No probe. The `reason` becomes the map's `probe` attribute."""

    reason: str


SWITCHED_OFF = SkippedProbe("switched off")


@dataclass(frozen=True, eq=False)
class Probe:
    """A few training profiles, and what they gave in training.

    Attributes
    ----------
    cells
        The time step, row and column of each profile in the cube, of shape (n_profiles, 3).
    transforms
        The georeference of each profile's cell.
    channels
        The encoded values of those cells, of shape (n_profiles, n_channels).
    channel_sd
        Each channel's standard deviation over all training rows.
    is_context
        Marks the channels of the derived layers whose inputs are all compared themselves.
    n_gaps
        The number of missing values in each profile's patch.
    median_band
        The band whose predictions are compared.
    predictions
        Its values on the modelled scale, of shape (n_profiles, n_outputs).
    target_sd
        Each target's standard deviation on its scale.
    """

    cells: np.ndarray
    transforms: list[Affine]
    channels: np.ndarray
    channel_sd: np.ndarray
    is_context: np.ndarray
    n_gaps: np.ndarray
    median_band: Band
    predictions: np.ndarray
    target_sd: np.ndarray

    def check(self, bands: BandSet, patches: np.ndarray) -> BandSet:
        """Raise if a third of the profiles differ from training, and warn if fewer do.

        `patches` are the cube's raw values, of shape (n_profiles, n_predictors, window, window). `bands` is returned
        unchanged, so that the tiles of a Dask graph can depend on this check.
        """
        assert bands.final is not None
        encoding = bands.final.encoding
        is_present, is_changed = self._compare_channels(encoding, centre_cells(patches))
        # Cutting or masking a cube rightly changes a derived layer nearby, while its inputs stay the same.
        is_changed_context = is_changed & self.is_context
        is_changed_input = is_changed & ~self.is_context
        is_failing = is_changed_input.any(axis=1)
        n_with_data = int(is_present.any(axis=1).sum())
        if not n_with_data:
            logger.warning("The cube has no data at any probed training profile, so it is mapped unchecked.")
        _report_changed_context(encoding, is_changed_context[~is_failing])

        if bands.needs_members:
            # Masking a cube, or filling its gaps, rightly changes the predictions nearby.
            has_same_gaps = find_missing(patches, encoding.predictors).sum(axis=(1, 2, 3)) == self.n_gaps
            is_comparable = is_present.all(axis=1) & has_same_gaps & ~is_changed.any(axis=1)
            for profile in np.flatnonzero(is_comparable).tolist():
                is_failing[profile] = not self._has_same_prediction(profile, patches[profile], bands)

        if is_failing.any():
            changed_layers = encoding.predictor_names_of(is_changed_input.any(axis=0))
            _report_failures(int(is_failing.sum()), n_with_data, changed_layers)
        return bands

    def _compare_channels(self, encoding: Encoding, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Mark the values that the cube has, and those that differ, in two arrays of shape (n_profiles, n_channels)."""
        predictor_of_channel = [channel.predictor for channel in encoding.channels]
        is_present = ~find_missing(centres, encoding.predictors)[:, predictor_of_channel]
        differences = np.abs(encoding.encode_table(centres) - self.channels)
        return is_present, is_present & (differences > PREDICTOR_TOLERANCE_SD * self.channel_sd)

    def _has_same_prediction(self, profile: int, patch: np.ndarray, bands: BandSet) -> bool:
        """Return whether mapping a profile's patch, at full precision, gives the prediction from training."""
        median_only = replace(bands, bands=(self.median_band,), area=None, hardware=Hardware(bands.hardware.device))
        medians = predict_tile(patch, self.transforms[profile], bands=median_only, edge="fill")[:, 0, 0]
        errors = np.abs(bands.target_set.encode(medians) - self.predictions[profile])
        return bool((errors <= PREDICTION_TOLERANCE_SD * self.target_sd).all())


def _report_changed_context(encoding: Encoding, is_changed: np.ndarray) -> None:
    """Warn of the derived layers that `is_changed`, of shape (n_profiles, n_channels), marks."""
    if is_changed.any():
        logger.warning(
            "The derived layers %s differ from training at %d probed profiles, as near the edge of a cube that was "
            "cut or masked. To map a part with its real surroundings, pass the whole cube and extent=.",
            join_names(encoding.predictor_names_of(np.asarray(is_changed.any(axis=0)))),
            is_changed.any(axis=1).sum(),
        )


def _report_failures(n_failing: int, n_with_data: int, changed_layers: list[str]) -> None:
    """Raise if at least a third of the profiles with data fail, and otherwise warn."""
    if changed_layers:
        cause = f"other values in {join_names(changed_layers)}"
    else:
        cause = "other predictions from the same centre cells"
    finding = f"{n_failing} of {n_with_data} probed training profiles get {cause}"
    if 3 * n_failing >= n_with_data:
        raise ValueError(
            f"This is not the cube that the model was trained on: {finding}. Check for other units, swapped or "
            "updated layers, or a stale model. If it is other data on purpose, such as another date or a "
            "scenario, pass probe=False."
        )
    logger.warning("The cube differs locally from the one that the model was trained on: %s.", finding)


# Choosing the profiles


def plan_probe(fitted: FittedModel, layers: Layers, map_cells: GridSlice) -> Probe | SkippedProbe:
    """Return a probe of training profiles within `map_cells`, or else the reason why none can be probed."""
    training = fitted.training
    if "cell_x" not in training:
        return SkippedProbe("none: the model was trained on a table")
    rows, columns, is_on_map = _locate_training_cells(fitted, layers.grid, map_cells)
    steps = _locate_training_steps(fitted, layers)
    candidates = np.flatnonzero(is_on_map & (steps >= 0))
    if not len(candidates):
        return SkippedProbe("none: no training profile lies on this cube's cells and dates")

    n_gaps = training.gaps.to_numpy()
    without_gaps = candidates[n_gaps[candidates] == 0]
    if len(without_gaps) >= MAX_PROFILES:
        candidates = without_gaps
    cells = np.column_stack([steps, rows, columns])
    chosen = candidates[_choose_far_apart(cells[candidates, 1:])]

    channels = fitted.primary_cv.dissimilarity.reference
    predictions = fitted.target_set.encode(training.filter(like="predicted_").to_numpy())
    observed = training.filter(like="observed_").to_numpy()
    target_sd = [np.nanstd(fitted.target_set[target].forward(values)) for target, values in enumerate(observed.T)]
    return Probe(
        cells=cells[chosen],
        transforms=[layers.grid.subgrid(row, column, 1, 1).transform for _, row, column in cells[chosen]],
        channels=channels[chosen],
        channel_sd=channels.std(axis=0),
        is_context=_find_context_channels(fitted),
        n_gaps=n_gaps[chosen],
        median_band=model_bands(fitted, "ensemble_median").bands[0],
        predictions=predictions[chosen],
        target_sd=np.array(target_sd),
    )


def describe_probe(probe: Probe | SkippedProbe) -> str:
    """Return a map's `probe` attribute: what is checked, or the reason why nothing is."""
    if isinstance(probe, SkippedProbe):
        return probe.reason
    return (
        f"before any tile, {len(probe.cells)} training profiles are compared where the cube has data; "
        "a third differing stops the map"
    )


def _locate_training_cells(
    fitted: FittedModel, grid: Grid, map_cells: GridSlice
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row and column of each training cell on `grid`, and whether it is exactly one of `map_cells`."""
    to_grid = transformer(CRS.from_wkt(fitted.recipe.crs), grid.crs)
    x, y = to_grid.transform(fitted.training.cell_x, fitted.training.cell_y)
    rows, columns, is_on_map = grid.locate(x, y)
    centre_x, centre_y = grid.centres(rows, columns)
    is_on_map &= np.abs(centre_x - grid.wrap_longitude(x)) < CENTRE_TOLERANCE_CELLS * grid.cell_width
    is_on_map &= np.abs(centre_y - y) < CENTRE_TOLERANCE_CELLS * grid.cell_height
    if grid.wraps:
        # A map across the seam of a global grid counts its columns on past the last.
        columns = map_cells.left + (columns - map_cells.left) % grid.columns
    is_on_map &= map_cells.contains(rows, columns)
    return rows, columns, is_on_map


def _locate_training_steps(fitted: FittedModel, layers: Layers) -> np.ndarray:
    """Return the cube's time step for each training row, or -1 where the cube is not known to have its date."""
    training = fitted.training
    n_steps = layers.count_steps([predictor.name for predictor in fitted.recipe.predictors])
    if "cell_time" not in training:
        return np.full(len(training), -1 if n_steps > 1 else 0)
    if n_steps:
        step_of_time = {time: step for step, time in enumerate(pd.Index(layers.times.values))}
        return training.cell_time.map(step_of_time).fillna(-1).to_numpy(np.int64)
    if layers.moment is not None:
        return np.where(training.cell_time != layers.moment, -1, 0)
    return np.full(len(training), -1)


def _find_context_channels(fitted: FittedModel) -> np.ndarray:
    """Mark the channels of those derived layers whose inputs all have channels too."""
    encoding = fitted.final.encoding
    names = [encoding.predictors[channel.predictor].name for channel in encoding.channels]
    context_names = {layer.name for layer in fitted.recipe.derived if set(layer.inputs) <= set(names)}
    return np.array([name in context_names for name in names], bool)


def _choose_far_apart(cells: np.ndarray) -> np.ndarray:
    """Return the positions of up to `MAX_PROFILES` cells, each as far as can be from those before it."""
    chosen = [0]
    distance_to_chosen = np.full(len(cells), np.inf)
    while len(chosen) < MAX_PROFILES:
        offsets = cells - cells[chosen[-1]]
        distance_to_chosen = np.minimum(distance_to_chosen, np.hypot(*offsets.T))
        if not distance_to_chosen.any():
            break
        chosen.append(int(distance_to_chosen.argmax()))
    return np.array(chosen)
