"""The probe: a few training profiles must get their stored predictions from this cube before any tile does."""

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
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.predictors import find_missing
from xsoilcnn.cube.tiles import centre_cells
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.geo.grid import GridSlice, transformer
from xsoilcnn.mapping.tile import predict_tile

logger = logging.getLogger(__name__)

PROFILES = 9
NOTE = "before any tile, {} training profiles are compared where the cube has data; a third differing stops the map"
# In standard deviations of the target and of a predictor: above rounding and packing, far below a wrong layer.
PREDICTION_TOLERANCE, PREDICTOR_TOLERANCE = 0.01, 0.01


@dataclass(frozen=True, eq=False)
class Probe:
    """What the profiles at `cells` (time, row, column) gave in training.

    `channels` are their encoded centres, and `gaps` their counts of missing values. `expected` is (profile, target)
    on the modelled scale, and `scale` the targets' spread there. `is_context` marks the channels of derived layers
    whose inputs are all compared themselves. `channel_sd` is each channel's spread in training.
    """

    cells: np.ndarray
    median: Band
    transforms: list[Affine]
    channels: np.ndarray
    gaps: np.ndarray
    expected: np.ndarray
    scale: np.ndarray
    is_context: np.ndarray
    channel_sd: np.ndarray

    def __call__(self, bands: BandSet, patches: np.ndarray) -> BandSet:
        """Hand on `bands`, unless a third of the (profile, predictor, y, x) `patches` differ from training."""
        assert bands.final is not None
        encoding = bands.final.encoding
        centres = centre_cells(patches)
        present = ~find_missing(centres, encoding.predictors)[:, [channel.predictor for channel in encoding.channels]]
        shifts = np.abs(encoding.encode_table(centres) - self.channels)
        moved = present & (shifts > PREDICTOR_TOLERANCE * self.channel_sd)
        # Cutting or masking a cube rightly changes a derived layer nearby, while its inputs stay the same.
        other_context = moved & self.is_context
        moved &= ~self.is_context
        failing, seen = moved.any(axis=1), present.any(axis=1)
        if not seen.any():
            logger.warning("The cube has no data at any probed training profile, so it is mapped unchecked.")
        # Masking a cube, or filling its gaps, rightly changes the predictions nearby.
        comparable = present.all(axis=1) & (find_missing(patches, encoding.predictors).sum(axis=(1, 2, 3)) == self.gaps)
        comparable &= ~other_context.any(axis=1)
        if other_context[~failing].any():
            logger.warning(
                "The derived layers %s differ from training at %d probed profiles, as near the edge of a cube that was "
                "cut or masked. To map a part with its real surroundings, pass the whole cube and extent=.",
                join_names(encoding.predictors_behind(other_context[~failing].any(axis=0))),
                other_context[~failing].any(axis=1).sum(),
            )
        for profile in np.flatnonzero(comparable & ~failing) if bands.needs_members else ():
            only_median = replace(bands, bands=(self.median,), area=None, hardware=Hardware(bands.hardware.device))
            mapped = predict_tile(patches[profile], self.transforms[profile], bands=only_median, edge="fill")[:, 0, 0]
            error = np.abs(bands.target_set.encode(mapped) - self.expected[profile])
            failing[profile] = not (error <= PREDICTION_TOLERANCE * self.scale).all()
        if not failing.any():
            return bands
        layers = encoding.predictors_behind(moved.any(axis=0))
        cause = f"other values in {join_names(layers)}" if layers else "other predictions from the same centre cells"
        finding = f"{failing.sum()} of {seen.sum()} probed training profiles get {cause}"
        if 3 * failing.sum() >= seen.sum():
            raise ValueError(
                f"This is not the cube that the model was trained on: {finding}. Check for other units, swapped or "
                "updated layers, or a stale model. If it is other data on purpose, such as another date or a "
                "scenario, pass probe=False."
            )
        logger.warning("The cube differs locally from the one that the model was trained on: %s.", finding)
        return bands


def plan_probe(ensemble: FittedModel, layers: Layers, span: GridSlice) -> Probe | str:
    """The probe of the profiles within `span`; or the reason why no profile can be probed."""
    known, grid = ensemble.training, layers.grid
    if "cell_x" not in known:
        return "none: the model was trained on a table"
    x, y = transformer(CRS.from_wkt(ensemble.recipe.crs), grid.crs).transform(known.cell_x, known.cell_y)
    rows, columns, usable = grid.locate(x, y)
    centre_x, centre_y = grid.centres(rows, columns)
    usable &= np.abs(centre_x - grid.own_longitude(x)) < 0.05 * grid.cell_width
    usable &= np.abs(centre_y - y) < 0.05 * grid.cell_height
    columns = span.left + (columns - span.left) % grid.columns if grid.wraps else columns
    usable &= span.holds(rows, columns)
    names = [predictor.name for predictor in ensemble.recipe.predictors]
    steps = np.zeros_like(rows)
    if "cell_time" in known and layers.steps(names):
        step_of = {time: step for step, time in enumerate(pd.Index(layers.times.values))}
        steps = known.cell_time.map(step_of).fillna(-1).to_numpy(np.int64)
    elif "cell_time" in known and layers.moment is not None:
        steps -= (known.cell_time != layers.moment).to_numpy()
    elif "cell_time" in known or layers.steps(names) > 1:
        steps -= 1
    candidates = np.flatnonzero(usable & (steps >= 0))
    if not len(candidates):
        return "none: no training profile lies on this cube's cells and dates"

    whole = candidates[known.gaps.to_numpy()[candidates] == 0]
    candidates = whole if len(whole) >= PROFILES else candidates
    chosen = candidates[_spread_out(np.column_stack([rows, columns])[candidates])]
    expected = ensemble.transform.forward(known.filter(like="predicted_").to_numpy())
    observed = known.filter(like="observed_").to_numpy()
    return Probe(
        np.column_stack([steps, rows, columns])[chosen],
        model_bands(ensemble, "ensemble_median").bands[0],
        [grid.part(row, column, 1, 1).transform for row, column in zip(rows[chosen], columns[chosen], strict=True)],
        ensemble.primary_cv.dissimilarity.reference[chosen],
        known.gaps.to_numpy()[chosen],
        expected[chosen],
        np.array([np.nanstd(ensemble.transform[t].forward(own)) for t, own in enumerate(observed.T)]),
        _context_channels(ensemble),
        ensemble.primary_cv.dissimilarity.reference.std(axis=0),
    )


def probe_note(planned: Probe | str) -> str:
    return planned if isinstance(planned, str) else NOTE.format(len(planned.cells))


def _context_channels(fitted: FittedModel) -> np.ndarray:
    """Mark the channels of those derived layers whose inputs all have channels too."""
    encoding = fitted.final.encoding
    names = [encoding.predictors[channel.predictor].name for channel in encoding.channels]
    context = {layer.name for layer in fitted.recipe.derived if set(layer.inputs) <= set(names)}
    return np.array([name in context for name in names], bool)


def _spread_out(cells: np.ndarray) -> np.ndarray:
    """Positions of up to `PROFILES` cells, each as far as can be from those before it."""
    chosen, apart = [0], np.full(len(cells), np.inf)
    while len(chosen) < PROFILES:
        apart = np.minimum(apart, np.hypot(*(cells - cells[chosen[-1]]).T))
        if not apart.any():
            break
        chosen.append(int(apart.argmax()))
    return np.array(chosen)
