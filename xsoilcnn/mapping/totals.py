"""A map's totals by region, with intervals."""

import logging
from itertools import product
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from xsoilcnn._core.checks import as_float, join_names, require_choice, require_known
from xsoilcnn.bands.axes import band_units, target_positions
from xsoilcnn.bands.band_kinds import mean_band_names
from xsoilcnn.cube.axes import with_regular_axes
from xsoilcnn.cube.stores import require_complete
from xsoilcnn.ensemble import calibration
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.ensemble.storage import require_made_by
from xsoilcnn.geo.coordinates import GridCoords
from xsoilcnn.geo.regions import Regions
from xsoilcnn.mapping.zonal import sum_by_region
from xsoilcnn.targets.units import SQUARE_METRES, normalise_units
from xsoilcnn.uncertainty.aggregation import ErrorField

logger = logging.getLogger(__name__)

COLUMNS = ["area", "mean", "total", "lower", "upper", "outside_aoa", "unmapped_area"]
# A polygon's area and the sum of its cells' differ by rounding, and by the curvature of their edges.
SAME_AREA, FOLDED = 1e-4, 1.05
SIDE_IN_MEMORY = 1024


def region_totals(
    maps: xr.Dataset,
    source: Any,
    ensemble: FittedModel,
    name: str | None,
    level: float,
    area_units: str,
    label: str | None,
    progress: bool | None,
) -> pd.DataFrame:
    require_complete(maps.attrs, "The map")
    as_float("level", level, below=1, zero=False)
    require_choice("area_units", area_units := normalise_units(str(area_units)), SQUARE_METRES)
    maps = with_regular_axes(maps)
    frame = GridCoords.of(maps)
    band = _mean_band(maps, ensemble, name)
    # The AOA's own dimensions come last, so that its planes repeat along the band's.
    last = [dim for dim in (maps["aoa"].dims if "aoa" in maps else ()) if dim not in frame.dims]
    band = band.transpose(..., *last, *frame.dims)
    planes = {dim: band.sizes[dim] for dim in band.dims[:-2]}
    targets = target_positions(band, ensemble.recipe).set_dims(planes).values.ravel().tolist()
    require_made_by(ensemble, maps, str(band.name))
    labels, factors = band_units(band, ensemble.recipe)
    if (factors != 1).any():
        # The errors were calibrated in the model's units.
        band = band.copy(data=(band.variable * factors).data)
    regions = Regions.on(frame.grid, source, label)
    fields = [error_field(ensemble, target) for target in targets]
    aoa = _north_up(maps["aoa"].transpose(*last, *frame.dims), frame) if "aoa" in maps else None
    sizes, space = [field.size for field in fields], ensemble.space
    found = sum_by_region(_north_up(band, frame), aoa, frame.grid, regions.shapes, sizes, space, progress)

    lines = [
        _line(regions, region, found[region].by_plane[plane], found[region].lumps[:, plane], field, level)
        if region in found
        else {"unmapped_area": regions.areas[region]}
        for region, (plane, field) in product(range(len(regions.labels)), enumerate(fields))
    ]
    table = pd.DataFrame(lines, _index(regions.labels, band), COLUMNS, np.float64)
    to_model = np.tile(factors.set_dims(planes).values.ravel(), len(regions.labels))
    table[["mean", "total", "lower", "upper"]] /= to_model[:, None]
    table[["mean_lower", "mean_upper"]] = table[["lower", "upper"]].div(table["area"], axis=0)
    by_plane = [_total_units(str(units), area_units) for units in labels.set_dims(planes).values.ravel()]
    units, per = zip(*by_plane * len(regions.labels), strict=True)
    table[["total", "lower", "upper"]] /= np.array(per)[:, None]
    table[["area", "unmapped_area"]] /= SQUARE_METRES[area_units]
    _log_gaps(table)
    return table.assign(total_units=units)


def error_field(ensemble: FittedModel, target: int) -> ErrorField:
    """From the out-of-fold errors of a target's mean."""
    if (key := (ErrorField, target)) not in ensemble.memo:
        names, mean = ensemble.recipe.targets, calibration.fit_mean(ensemble, "global", None, target)
        rows = {t: calibration.select_rows(ensemble.primary_cv.rows, names[t], "cv") for t in mean.inputs}
        means, own = mean.from_medians(*(part.predicted.to_numpy() for part in rows.values())), rows[target]
        points = ensemble.space.embed(own.x.to_numpy(), own.y.to_numpy())
        observed, folds = own.observed.to_numpy(), own.fold.to_numpy()
        scale, clamp = ensemble.target_set[target], ensemble.final.clamps[target]
        ensemble.memo[key] = ErrorField.fit(points, observed, means, folds, scale, clamp, names[target])
    return ensemble.memo[key]


def _line(
    regions: Regions, region: int, sums: np.ndarray, lumps: np.ndarray, field: ErrorField, level: float
) -> dict[str, float]:
    (area, total, outside, gaps), whole = sums, regions.areas[region]
    if area > FOLDED * whole and not regions.grid.crs.is_geographic:
        raise ValueError(
            f"The region {regions.labels[region]!r} covers more of the map than its own area, since the map's "
            "projection tears or repeats it. Split it there, or give it in the map's CRS."
        )
    # A neighbour that only borders the map gets a sliver of it through rounding.
    if area <= 1e-9 * whole:
        return {"unmapped_area": whole}
    lower, upper = area * field.bounds(total / area, field.standard_error(lumps, area), level)
    beyond = regions.reaches_edge(region) and whole - area - gaps > SAME_AREA * whole
    values = area, total / area, total, lower, upper, outside / area, whole - area if beyond else gaps
    return dict(zip(COLUMNS, values, strict=True))


def _mean_band(maps: xr.Dataset, ensemble: FittedModel, name: str | None) -> xr.DataArray:
    present = list(map(str, maps.data_vars))
    if name is None and not (name := next((mean for mean in mean_band_names() if mean in present), None)):
        raise ValueError(
            f"The map has no mean among {join_names(present)}. Map it with the default bands, or pass band=."
        )
    require_known([name], present, "band")
    band = maps[name]
    if name.startswith("smeared_mean") or band.attrs.get("summable") == "yes":
        return band
    if name not in mean_band_names():
        raise ValueError(f"{name!r} is no mean, so its sum is no total. Leave band= out.")
    targets = target_positions(band, ensemble.recipe).values.ravel()
    if transformed := [ensemble.recipe.targets[t] for t in targets if ensemble.recipe.scales[t]]:
        raise ValueError(
            f"{name} of {join_names(transformed)} is a back-transformed median, whose sum is biased. Map smeared_mean, "
            "or add it with maps.assign(smeared_mean=maps.dsm.smear(model))."
        )
    return band


def _north_up(band: xr.DataArray, frame: GridCoords) -> da.Array:
    chunks = {} if band.chunks else dict.fromkeys(band.dims, -1) | dict.fromkeys(frame.dims, SIDE_IN_MEMORY)
    return frame.flip(band.chunk(chunks).data)


def _index(regions: pd.Index, band: xr.DataArray) -> pd.Index:
    """The regions, and within each the band's planes."""
    if band.ndim == 2:
        return regions
    dims, planes = band.dims[:-2], np.indices((len(regions), *band.shape[:-2])).reshape(band.ndim - 1, -1)
    levels = [regions.get_level_values(level)[planes[0]] for level in range(regions.nlevels)]
    levels += [band[dim].to_index()[positions] for dim, positions in zip(dims, planes[1:], strict=True)]
    # Levels in order of appearance, so that pandas sees a sorted index.
    codes, labels = zip(*(level.factorize() for level in levels), strict=True)
    return pd.MultiIndex(labels, codes, names=[*regions.names, *dims])


def _total_units(units: str, area_units: str) -> tuple[str, float]:
    """Those of a total, and the m² that the map's values are taken to be per.

    >>> _total_units("t C ha-1", "m2"), _total_units("g/kg", "km2")
    (('t C', 10000.0), ('(g/kg) km2', 1000000.0))
    """
    amount, _, per = normalise_units(units).rpartition("/")
    if amount and per in SQUARE_METRES:
        return amount, SQUARE_METRES[per]
    return f"({units}) {area_units}", SQUARE_METRES[area_units]


def _log_gaps(table: pd.DataFrame) -> None:
    missing = table["total"].isna()
    partial = ~missing & (table["unmapped_area"] > 0.01 * table["area"])
    if missing.any() or partial.any():
        logger.warning(
            "Of %d totals, %d have no mapped cell, and %d leave over 1%% of their region out. See unmapped_area.",
            len(table), missing.sum(), partial.sum(),
        )  # fmt: skip
