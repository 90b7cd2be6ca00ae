"""Means of each profile over layers, kept within each property's range."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np
import pandas as pd

from xsoilcnn._checks import number, require_choice
from xsoilcnn.samples.compositions import TEXTURE
from xsoilcnn.samples.depth_columns import SHALLOWEST_PROFILE
from xsoilcnn.samples.profiles import TOLERANCE, Profiles
from xsoilcnn.samples.splines import layer_means

Method = Literal["spline", "weighted_mean"]


@dataclass(frozen=True)
class LayerMeans:
    """(profile, layer) arrays: each column's `means`, the thickness that is `covered`, and that of the `soil`.

    Per row of the horizons, `has_value` tells whether anything was measured, and `overlapping` whether it lost to
    a horizon that it overlaps.
    """

    edges: np.ndarray
    means: dict[str, np.ndarray]
    covered: np.ndarray
    soil: np.ndarray
    has_value: np.ndarray
    overlapping: np.ndarray
    min_coverage: float


@dataclass(frozen=True)
class Averaging:
    edges: np.ndarray
    spline: bool
    lam: float
    min_coverage: float

    @classmethod
    def checked(
        cls, depths: Sequence[float], method: Method, lam: float, min_coverage: float, table_units: str | None
    ) -> "Averaging":
        require_choice("method", method, get_args(Method))
        edges = np.array(depths)
        usable = edges.ndim == 1 and len(edges) > 1 and edges.dtype.kind in "iuf" and np.isfinite(edges).all()
        if not usable or edges[0] < 0 or (edges[1:] <= edges[:-1]).any():
            raise ValueError(
                f"depths must be two or more edges that rise from 0 or more, as (0, 30, 100), not {depths}."
            )
        if edges[-1] <= SHALLOWEST_PROFILE and table_units != "cm":
            raise ValueError(f"depths={depths} looks like metres. Give the edges in cm, whatever the table's units.")
        if number("min_coverage", min_coverage) > 1:
            raise ValueError(f"min_coverage is a share of the layer, up to 1, not {min_coverage}.")
        return cls(edges, method == "spline", number("lam", lam) if method == "spline" else 0.0, min_coverage)

    def apply(
        self, profiles: Profiles, measured: Mapping[str, np.ndarray], ranges: Mapping[str, tuple[float, float]]
    ) -> LayerMeans:
        soil = np.diff(np.minimum(self.edges, profiles.bedrock[:, None]), axis=1)
        needed = self.min_coverage * soil - TOLERANCE
        horizons = {}
        overlapping = np.zeros(len(profiles.table), bool)
        for name, values in measured.items():
            horizons[name], lost = profiles.measured(values)
            overlapping |= lost
        results = {name: self._means(horizons[name], needed) for name in measured}
        overshoots = {
            name: ((means < ranges[name][0]) | (means > ranges[name][1])).any(axis=1)
            for name, (means, _) in results.items()
        }
        # Sand, silt and clay keep their sum only if they are averaged alike.
        texture = [name for name in measured if name.lower() in TEXTURE]
        overshoots |= dict.fromkeys(texture, np.sum([overshoots[name] for name in texture], axis=0) > 0)
        for name, rows in overshoots.items():
            if rows.any():
                plain_means, plain_covered = replace(self, spline=False, lam=0.0)._means(horizons[name], needed)
                means, covered = results[name]
                # A mean that only rounding takes outside the range is put back.
                inside = plain_means.clip(*ranges[name])
                means[rows] = np.where(np.isclose(inside, plain_means), inside, plain_means)[rows]
                covered[rows] = plain_covered[rows]
        # The least that any value speaks for, so that their product with it is no more than was measured.
        thickness = np.fmin.reduce([np.where(np.isnan(means), np.nan, covered) for means, covered in results.values()])
        return LayerMeans(
            self.edges,
            {name: means for name, (means, _) in results.items()},
            np.where(np.isnan(thickness), np.max([covered for _, covered in results.values()], axis=0), thickness),
            soil,
            np.isfinite(list(measured.values())).sum(axis=0) > 0,
            overlapping,
            self.min_coverage,
        )

    def _means(self, horizons: pd.DataFrame, needed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = horizons.profile.to_numpy().searchsorted(np.arange(len(needed) + 1))
        top, bottom, values = (horizons[name].to_numpy(np.float64, copy=True) for name in ("top", "bottom", "value"))
        means, covered = layer_means(starts, top, bottom, values, self.edges.astype(np.float64), self.spline, self.lam)
        means[covered < needed] = np.nan
        return means, covered
