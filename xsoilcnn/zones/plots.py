"""Pictures of a mixture search and of its zones."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from xsoilcnn._core.display import aspect_at, axes_or_new, escape_mathtext, format_number
from xsoilcnn.geo.coordinates import GridCoords

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_SIDE = 2000  # cells drawn


def plot_profiles(profiles: pd.DataFrame, values: pd.DataFrame, ax: "Axes | None") -> "Axes":
    ax, means = axes_or_new(ax), profiles.iloc[:, 1:]
    scores = ((means - values.mean()) / values.std().replace(0, np.inf)).to_numpy().T
    image = ax.imshow(scores, cmap="RdBu_r", vmin=-2, vmax=2, aspect="auto")
    for (row, column), score in np.ndenumerate(scores):
        colour = "white" if abs(score) > 1.2 else "black"
        ax.text(
            column,
            row,
            format_number(means.iloc[column, row]),
            ha="center",
            va="center",
            color=colour,
            fontsize="small",
        )
    ax.set_xticks(range(len(means)), [f"{zone}\n({count})" for zone, count in profiles.iloc[:, 0].items()])
    ax.set_yticks(range(means.shape[1]), map(escape_mathtext, means.columns))
    ax.set(xlabel="Zone (sites)", title="Means by zone")
    ax.figure.colorbar(image, ax=ax, label="Standard deviations from the overall mean")
    return ax


def plot_sites(places: pd.DataFrame, sites: pd.DataFrame, n_zones: int, ax: "Axes | None") -> "Axes":
    ax, (x, y) = axes_or_new(ax), places.to_numpy().T
    zone, size = sites.zone.to_numpy(np.float64, na_value=np.nan), np.clip(25_000 / len(sites), 2, 40)
    dots = ax.scatter(x, y, size, zone, linewidths=0, **_colours(n_zones))
    marks: dict[str, tuple[np.ndarray, dict[str, Any]]] = {
        "uncertain": (sites.uncertain.to_numpy(bool, na_value=False), {"facecolors": "none", "edgecolors": "black"}),
        "unclassified": (np.isnan(zone), {"marker": "x", "color": "grey"}),
    }
    for label, (marked, style) in marks.items():
        if marked.any():
            ax.scatter(x[marked], y[marked], size, linewidths=0.6, label=label, **style)
            ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=2, fontsize="small", frameon=False)
    in_degrees = places.columns[1].lower().startswith("lat") and (np.abs(y) < 90).any()
    return _finish(ax, dots, n_zones, list(places.columns), np.mean(y[np.abs(y) < 90]) if in_degrees else 0)


def plot_raster(maps: xr.Dataset, n_zones: int, ax: "Axes | None") -> "Axes":
    if "zone" not in getattr(maps, "data_vars", ()) or maps.sizes.get("zone_number", n_zones) != n_zones:
        raise ValueError("maps is not a map of these zones. Give the whole result of cube.dsm.zones(zones).")
    ax, frame = axes_or_new(ax), GridCoords.of(maps)
    west, south, east, north = frame.grid.bounds
    step = -(-max(frame.grid.shape) // MAX_SIDE)
    cells = frame.flip(maps["zone"].transpose(*frame.dims)[::step, ::step].to_numpy())
    image = ax.imshow(cells, extent=(west, east, south, north), interpolation="nearest", **_colours(n_zones))
    return _finish(ax, image, n_zones, frame.dims[::-1], (south + north) / 2 * frame.grid.crs.is_geographic)


def _colours(n_zones: int) -> dict[str, Any]:
    from matplotlib import colormaps
    from matplotlib.colors import ListedColormap

    # Without its two ends, which are both nearly black.
    colours = colormaps["turbo"](np.linspace(0.08, 0.92, n_zones))
    return {"cmap": ListedColormap(colours), "vmin": 0.5, "vmax": n_zones + 0.5}


def _finish(ax: "Axes", drawn: Any, n_zones: int, names: Any, latitude: float) -> "Axes":
    xlabel, ylabel = (escape_mathtext(str(name)) for name in names)
    ax.set(xlabel=xlabel, ylabel=ylabel, title="Soil zones", aspect=aspect_at(latitude))
    ax.locator_params(nbins=5)
    ax.figure.colorbar(drawn, ax=ax, ticks=range(1, n_zones + 1), label="Zone")
    return ax
