"""From the names of bands to a calibrated `BandSet`, and from computed bands to a described map."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import get_args

import pandas as pd
import xarray as xr

from xsoilcnn._core.checks import as_names, require_choice
from xsoilcnn._core.compute import CPU, Hardware
from xsoilcnn._core.formats import MODEL_ATTRIBUTE
from xsoilcnn._core.warnings import warn_user
from xsoilcnn.applicability.dissimilarity import Dissimilarity
from xsoilcnn.bands.axes import target_axes, target_coords
from xsoilcnn.bands.band_kinds import BY_TARGET_ATTRIBUTE, BandRequest, PredictorMeasure, parse_band_name
from xsoilcnn.bands.band_set import Band, BandSet, Needs, any_needs
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.ensemble.storage import fingerprint
from xsoilcnn.uncertainty.conformal import Weighting

# The attributes that say what a band is. All others say how it was calibrated.
DESCRIPTIVE_ATTRIBUTES = ("long_name", "units", "comment", "summable", "flag_values", "flag_meanings")


def model_bands(
    fitted: FittedModel, names: str | Iterable[str] | None, weighting: Weighting = "point", hardware: Hardware = CPU
) -> BandSet:
    """Check and calibrate the bands that `names` asks for, or the targets' default bands for None."""
    require_choice("weighting", weighting, get_args(Weighting))
    if names is None:
        bands = _default_bands(fitted, weighting)
    else:
        bands = [_build_band(fitted, name, weighting) for name in dict.fromkeys(as_names(names))]
    if not bands:
        raise ValueError("bands is empty. Name at least one, such as 'ensemble_median'.")
    # Even without its members, the ensemble tells the window and the encoding.
    final = fitted.final if any_needs(bands, Needs.MEMBERS) else replace(fitted.final, members=())
    dissimilarity = fitted.primary_cv.dissimilarity
    return BandSet(
        tuple(bands),
        dissimilarity.encoding,
        dissimilarity if any_needs(bands, Needs.REFERENCE_ROWS) else None,
        final,
        fitted.target_set,
        target_axes(fitted.recipe),
        hardware=hardware,
    )


def _default_bands(fitted: FittedModel, weighting: Weighting) -> list[Band]:
    bands = []
    for name in fitted.target_set.default_bands:
        kind, options = parse_band_name(name)
        try:
            bands.append(kind.build(BandRequest(fitted, name, options, weighting)))
        except ValueError as error:
            if not kind.is_optional:
                raise
            warn_user(f"{name} is left out. {error}")
    return bands


def _build_band(fitted: FittedModel, name: str, weighting: Weighting) -> Band:
    kind, options = parse_band_name(name)
    return kind.build(BandRequest(fitted, name, options, weighting))


def predictor_band(dissimilarity: Dissimilarity, measure: str) -> Band:
    """Return the band of a measure such as "di" or "aoa", which needs no model."""
    kind, _ = parse_band_name(measure)
    assert isinstance(kind, PredictorMeasure)
    return kind.build_for(dissimilarity, measure)


def require_band_name(name: str) -> None:
    """Refuse a name that no model has a band for."""
    parse_band_name(name)


def calibration_table(fitted: FittedModel, names: str | Iterable[str] | None, weighting: Weighting) -> pd.DataFrame:
    """Return the calibration numbers in the bands' attributes, with a row for each band and target that has any."""
    targets = fitted.recipe.targets
    rows = {}
    for band in model_bands(fitted, names, weighting).bands:
        shared = {key: value for key, value in band.attrs.items() if key not in DESCRIPTIVE_ATTRIBUTES}
        stored = shared.pop(BY_TARGET_ATTRIBUTE, None)
        numbers_by_target = [{}] * len(targets) if stored is None else json.loads(stored)
        for target, numbers in zip(targets, numbers_by_target, strict=True):
            rows[band.name, target] = shared | numbers
    index = pd.MultiIndex.from_tuples(rows, names=["band", "target"])
    return pd.DataFrame(list(rows.values()), index).dropna(how="all")


def add_map_metadata(fitted: FittedModel, maps: xr.Dataset) -> xr.Dataset:
    """Return `maps` with the coordinates of targets and depths, and attributes that say which model made it."""
    # Only bands in the targets' units have this attribute.
    if any("summable" in band.attrs for band in maps.values()):
        maps = maps.assign_coords(target_coords(fitted.recipe))
    made_by = {MODEL_ATTRIBUTE: fingerprint(fitted)}
    maps = maps.copy()
    # Each band names its model too, since bands are combined across maps and exported apart.
    for name in maps.data_vars:
        maps.variables[name].attrs.update(made_by)
    final = fitted.final
    return maps.assign_attrs(
        **made_by,
        Conventions="CF-1.11",
        title=f"Predicted {', '.join(fitted.recipe.properties)}",
        source=f"xsoilcnn {final.learner.family}, {len(final.members)} seeds, calibrated on {fitted.primary_cv.design}",
    )
