"""A map's totals by region, with intervals."""

import logging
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
from xsoilcnn.ensemble.distributions import held_out_distributions
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.ensemble.storage import require_made_by
from xsoilcnn.geo.coordinates import GridCoords
from xsoilcnn.geo.regions import Regions
from xsoilcnn.mapping.zonal import RegionSums, sum_by_region
from xsoilcnn.targets.units import SQUARE_METRES, normalise_units
from xsoilcnn.training.contributions import COLUMN_PREFIX
from xsoilcnn.uncertainty.aggregation import ErrorField, KrigingRows

logger = logging.getLogger(__name__)

COLUMNS = ["area", "mean", "total", "lower", "upper", "outside_aoa", "unmapped_area"]
# A polygon's area and the sum of its cells' differ by this share through rounding and the curvature of their edges.
AREA_TOLERANCE = 1e-4
# A region that covers more than this multiple of its own area is torn or repeated by the map's projection.
MAX_COVERED_RATIO = 1.05
# A region that only borders the map gets up to this share of its area mapped, through rounding.
SLIVER_SHARE = 1e-9
# A map that is in memory is summed in square chunks of this side.
CHUNK_SIDE_CELLS = 1024


def region_totals(
    maps: xr.Dataset,
    polygons: Any,
    fitted: FittedModel,
    band_name: str | None,
    level: float,
    area_units: str,
    label: str | None,
    progress: bool | None,
) -> pd.DataFrame:
    """Return the table of ``maps.dsm.totals``, with a row for each region and each plane of the band.

    A plane is one combination of the band's targets, depths and times.
    """
    require_complete(maps.attrs, "The map")
    as_float("level", level, below=1, allow_zero=False)
    area_units = normalise_units(str(area_units))
    require_choice("area_units", area_units, SQUARE_METRES)
    maps = with_regular_axes(maps)
    coords = GridCoords.from_xarray(maps)

    band = _choose_mean_band(maps, fitted, band_name)
    aoa = maps["aoa"].transpose(..., *coords.dims) if "aoa" in maps else None
    # The AOA's own dimensions come last, so that its planes repeat along the band's.
    band = band.transpose(..., *(coords.dims if aoa is None else aoa.dims))
    targets = _for_each_plane(target_positions(band, fitted.recipe), band).tolist()
    require_made_by(fitted, maps, str(band.name))
    units, to_model_units = band_units(band, fitted.recipe)
    if (to_model_units != 1).any():
        # The errors were calibrated in the model's units.
        band = band.copy(data=(band.variable * to_model_units).data)

    regions = Regions.from_polygons(coords.grid, polygons, label)
    fields = [error_field(fitted, target) for target in targets]
    sums = sum_by_region(
        _north_up_array(band, coords),
        None if aoa is None else _north_up_array(aoa, coords),
        coords.grid,
        regions.shapes,
        [field.size for field in fields],
        fitted.space,
        progress,
    )
    rows = [
        _table_row(regions, region, sums.get(region), plane, field, level)
        for region in range(len(regions.labels))
        for plane, field in enumerate(fields)
    ]
    table = pd.DataFrame(rows, index=_table_index(regions.labels, band), columns=COLUMNS, dtype=np.float64)
    _convert_units(table, _for_each_plane(units, band), _for_each_plane(to_model_units, band), area_units)
    _report_gaps(table)
    return table


def error_field(fitted: FittedModel, target: int) -> ErrorField:
    """Return the spatial model of the out-of-fold errors of a target's mean. It is fitted once for each model."""
    key = (ErrorField, target)
    if key not in fitted.memo:
        fitted.memo[key] = _fit_error_field(fitted, target)
    return fitted.memo[key]


def _fit_error_field(fitted: FittedModel, target: int) -> ErrorField:
    names = fitted.recipe.targets
    rows = calibration.select_rows(fitted.primary_cv.rows, names[target], "cv")
    return ErrorField.fit(
        fitted.space.embed(rows.x.to_numpy(), rows.y.to_numpy()),
        rows.observed.to_numpy(),
        _held_out_means(fitted, target),
        rows.fold.to_numpy(),
        fitted.target_set[target],
        fitted.final.clamps[target],
        names[target],
        _kriging_rows(fitted, target, rows),
    )


def _held_out_means(fitted: FittedModel, target: int) -> np.ndarray:
    """Return the mean at each out-of-fold row of a target, as the map's default mean would have it."""
    if fitted.distributions and fitted.target_set[target].name:
        return held_out_distributions(fitted, target).mean
    estimator = calibration.fit_mean(fitted, "global", None, target)
    names = [fitted.recipe.targets[position] for position in estimator.inputs]
    rows_by_input = [calibration.select_rows(fitted.primary_cv.rows, name, "cv") for name in names]
    return estimator.from_medians(*(rows.predicted.to_numpy() for rows in rows_by_input))


def _kriging_rows(fitted: FittedModel, target: int, held_out: pd.DataFrame) -> KrigingRows | None:
    """Return what the errors of a kriged target depend on, or None if it is not kriged."""
    part = fitted.final.learner.part_before_kriging(fitted.final.members, target)
    if part is None:
        return None
    # Some designs hold out only a few of the profiles.
    profiles = fitted.training_predictions(fitted.recipe.targets[target]).dropna(subset="observed")
    points = fitted.space.embed(profiles.x.to_numpy(), profiles.y.to_numpy())
    return KrigingRows(held_out[COLUMN_PREFIX + part].to_numpy(), held_out.predicted.to_numpy(), points)


# The band that is summed


def _choose_mean_band(maps: xr.Dataset, fitted: FittedModel, name: str | None) -> xr.DataArray:
    """Return the band called `name`, or by default the map's best mean. Raise if its sum would be no total."""
    band_names = [str(band_name) for band_name in maps.data_vars]
    if name is None:
        means = [mean for mean in mean_band_names() if mean in band_names]
        if not means:
            raise ValueError(
                f"The map has no mean among {join_names(band_names)}. Map it with the default bands, or pass band=."
            )
        name = means[0]
    require_known([name], band_names, "band")
    band = maps[name]
    if name.startswith("smeared_mean") or band.attrs.get("summable") == "yes":
        return band
    if name not in mean_band_names():
        raise ValueError(f"{name!r} is no mean, so its sum is no total. Leave band= out.")
    targets = target_positions(band, fitted.recipe).values.ravel().tolist()
    transformed = [fitted.recipe.targets[target] for target in targets if fitted.target_set[target].name]
    if transformed:
        raise ValueError(
            f"{name} of {join_names(transformed)} is a back-transformed median, whose sum is biased. Map smeared_mean, "
            "or add it with maps.assign(smeared_mean=maps.dsm.smear(model))."
        )
    return band


def _for_each_plane(variable: xr.Variable, band: xr.DataArray) -> np.ndarray:
    """Broadcast `variable` to a flat array with a value for each plane of `band`, whose last axes are y and x."""
    leading_sizes = {dim: band.sizes[dim] for dim in band.dims[:-2]}
    return variable.set_dims(leading_sizes).values.ravel()


def _north_up_array(band: xr.DataArray, coords: GridCoords) -> da.Array:
    """Return the band's values as a north-up Dask array. A lazy band keeps its chunks."""
    if not band.chunks:
        band = band.chunk({dim: CHUNK_SIDE_CELLS if dim in coords.dims else -1 for dim in band.dims})
    return coords.flip(band.data)


# The table


def _table_row(
    regions: Regions, region: int, sums: RegionSums | None, plane: int, field: ErrorField, level: float
) -> dict[str, float]:
    """Return the columns for one region and plane, in m² and the model's units. `sums` is None off the map."""
    region_area = regions.areas[region]
    if sums is None:
        return {"unmapped_area": region_area}
    area, total, outside_area, gap_area = sums.by_plane[plane]
    if area > MAX_COVERED_RATIO * region_area and not regions.grid.crs.is_geographic:
        raise ValueError(
            f"The region {regions.labels[region]!r} covers more of the map than its own area, since the map's "
            "projection tears or repeats it. Split it there, or give it in the map's CRS."
        )
    if area <= SLIVER_SHARE * region_area:
        return {"unmapped_area": region_area}

    mean = total / area
    standard_error = field.standard_error(sums.by_block[:, plane], area)
    lower, upper = area * field.bounds(mean, standard_error, level)
    area_off_map = region_area - area - gap_area
    is_partly_off_map = regions.reaches_edge(region) and area_off_map > AREA_TOLERANCE * region_area
    return {
        "area": area,
        "mean": mean,
        "total": total,
        "lower": lower,
        "upper": upper,
        "outside_aoa": outside_area / area,
        "unmapped_area": region_area - area if is_partly_off_map else gap_area,
    }


def _table_index(region_labels: pd.Index, band: xr.DataArray) -> pd.Index:
    """Return an index of the regions, and within each region of the band's planes."""
    if band.ndim == 2:
        return region_labels
    plane_dims = band.dims[:-2]
    shape = (len(region_labels), *band.shape[:-2])
    region_positions, *plane_positions = np.indices(shape).reshape(len(shape), -1)
    levels = [region_labels.get_level_values(level)[region_positions] for level in range(region_labels.nlevels)]
    levels += [band[dim].to_index()[positions] for dim, positions in zip(plane_dims, plane_positions, strict=True)]
    # Levels are in order of appearance, so that pandas sees a sorted index.
    codes, labels = zip(*(level.factorize() for level in levels), strict=True)
    return pd.MultiIndex(labels, codes, names=[*region_labels.names, *plane_dims])


def _convert_units(table: pd.DataFrame, units: np.ndarray, to_model_units: np.ndarray, area_units: str) -> None:
    """Convert `table` in place to the band's units and `area_units`. Add the mean's bounds and the total's units.

    `units` and `to_model_units` have an entry for each plane of the band.
    """
    n_regions = len(table) // len(units)
    table[["mean", "total", "lower", "upper"]] /= np.tile(to_model_units, n_regions)[:, None]
    table[["mean_lower", "mean_upper"]] = table[["lower", "upper"]].div(table["area"], axis=0)
    by_plane = [_total_units(str(plane_units), area_units) for plane_units in units]
    total_units, square_metres = zip(*by_plane, strict=True)
    table[["total", "lower", "upper"]] /= np.tile(square_metres, n_regions)[:, None]
    table[["area", "unmapped_area"]] /= SQUARE_METRES[area_units]
    table["total_units"] = total_units * n_regions


def _total_units(units: str, area_units: str) -> tuple[str, float]:
    """Return the units of a total, and the area in m² that each of the map's values is taken to be per.

    >>> _total_units("t C ha-1", "m2"), _total_units("g/kg", "km2")
    (('t C', 10000.0), ('(g/kg) km2', 1000000.0))
    """
    numerator, _, denominator = normalise_units(units).rpartition("/")
    if numerator and denominator in SQUARE_METRES:
        return numerator, SQUARE_METRES[denominator]
    return f"({units}) {area_units}", SQUARE_METRES[area_units]


def _report_gaps(table: pd.DataFrame) -> None:
    """Warn of the totals that are missing, or that leave a part of their region out."""
    is_missing = table["total"].isna()
    is_partial = ~is_missing & (table["unmapped_area"] > 0.01 * table["area"])
    if is_missing.any() or is_partial.any():
        logger.warning(
            "Of %d totals, %d have no mapped cell, and %d leave over 1%% of their region out. See unmapped_area.",
            len(table),
            is_missing.sum(),
            is_partial.sum(),
        )
