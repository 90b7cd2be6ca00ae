"""Bands as xarray variables, with their CF attributes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from xsoilcnn.training.bands import PREDICTOR_BANDS, SOURCES, STATISTIC_BANDS, Band, interval_level, plane_indices
from xsoilcnn.training.ensemble import Ensemble

SPREAD = "Disagreement between seeds. It is far narrower than the error, and is no prediction interval."
FLAG_MEANINGS = {"aoa": "outside inside", "valid_mask": "missing predicted"}


def band_variables(
    ensemble: Ensemble, bands: Sequence[Band], planes: Any, dims: tuple[Any, ...]
) -> dict[str, xr.Variable]:
    """Label the NumPy or Dask `planes`, whose other axes are `dims`."""
    variables = {}
    for band, index in zip(bands, plane_indices(ensemble, bands), strict=True):
        several = len(index) > 1
        data = planes[index.start : index.stop] if several else planes[index.start]
        variables[band.name] = xr.Variable(("target", *dims) if several else dims, data, _attributes(ensemble, band))
    return variables


def describe(ensemble: Ensemble, result: xr.Dataset) -> xr.Dataset:
    """Add the target coordinate and the Dataset's attributes."""
    recipe = ensemble.recipe
    if "target" in result.dims:
        labels = {"target": recipe.targets, "target_units": recipe.units}
        result = result.assign_coords({name: ("target", np.array(text, object)) for name, text in labels.items()})
    return result.assign_attrs(
        Conventions="CF-1.11",
        title=f"Predicted {', '.join(recipe.targets)}",
        source=f"xsoilcnn {ensemble.learner.family}, {len(ensemble.members)} seeds, calibrated on {ensemble.design}",
    )


def _attributes(ensemble: Ensemble, band: Band) -> dict[str, Any]:
    name, recipe = band.name, ensemble.recipe
    attrs: dict[str, Any]
    if not band.per_target:
        attrs = {"long_name": PREDICTOR_BANDS[name], "units": "1"}
        if name in FLAG_MEANINGS:
            attrs |= {"flag_values": [0, 1], "flag_meanings": FLAG_MEANINGS[name]}
        return attrs | ({"threshold": ensemble.dissimilarity.threshold} if name in {"di", "aoa"} else {})
    numbers = band.numbers[0] if len(band.numbers) == 1 else list(band.numbers)
    if level := interval_level(name):
        meaning = f"{name.rpartition('_')[2]} bound of the {float(100 * level):g}% prediction interval"
        scale, source = recipe.transform or "native", SOURCES[ensemble.interval_role]
        attrs = {
            "half_width": numbers,
            "comment": f"Conformal, from {source} residuals on the {scale} scale.",
        }
    elif name == "smeared_mean":
        meaning, attrs = (
            "mean",
            {"smearing_factor": numbers, "comment": "This band may be summed over an area."},
        )
    else:
        meaning = STATISTIC_BANDS[name]
        attrs = {"comment": SPREAD} if name not in {"ensemble_median", "ensemble_mean"} else {}
        if recipe.transform and not attrs:
            attrs = {"comment": "Back-transformed, so its sum understates a total. Sum smeared_mean instead."}
    subject = f"{recipe.targets[0]}: " if len(recipe.targets) == 1 else ""
    units = {"units": recipe.units[0]} if len(set(recipe.units)) == 1 else {}
    return {"long_name": subject + meaning} | units | attrs
