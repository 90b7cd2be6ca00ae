"""Draw the zones' profiles, and maps of the zones."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from xsoilcnn._core.display import aspect_at_latitude, axes_or_new, escape_mathtext, format_number
from xsoilcnn.geo.coordinates import GridCoords

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable

# A raster with more cells along a side is thinned before it is drawn.
MAX_DRAWN_SIDE = 2000
# Beyond so many standard deviations, a profile's colour is dark enough to need white text.
DARK_Z_SCORE = 1.2


def plot_profiles(profiles: pd.DataFrame, values: pd.DataFrame, ax: "Axes | None") -> "Axes":
    """Draw a table of each zone's means, coloured by how far they lie from the means of all the sites' `values`."""
    ax = axes_or_new(ax)
    n_sites = profiles.iloc[:, 0]
    means = profiles.iloc[:, 1:]
    # An infinite spread gives a constant variable the neutral colour.
    z_scores = (means - values.mean()) / values.std().replace(0, np.inf)
    z_scores = z_scores.to_numpy().T
    image = ax.imshow(z_scores, cmap="RdBu_r", vmin=-2, vmax=2, aspect="auto")
    for (variable, zone), z_score in np.ndenumerate(z_scores):
        text = format_number(means.iloc[zone, variable])
        colour = "white" if abs(z_score) > DARK_Z_SCORE else "black"
        ax.text(zone, variable, text, ha="center", va="center", color=colour, fontsize="small")
    ax.set_xticks(range(len(means)), [f"{number}\n({count})" for number, count in n_sites.items()])
    ax.set_yticks(range(means.shape[1]), [escape_mathtext(name) for name in means.columns])
    ax.set(xlabel="Zone (sites)", title="Means by zone")
    ax.figure.colorbar(image, ax=ax, label="Standard deviations from the overall mean")
    return ax


def plot_sites(places: pd.DataFrame, classification: pd.DataFrame, n_zones: int, ax: "Axes | None") -> "Axes":
    """Draw the sites in their zones' colours, and mark the uncertain and the unclassified ones."""
    ax = axes_or_new(ax)
    x, y = places.to_numpy().T
    zone = classification.zone.to_numpy(np.float64, na_value=np.nan)
    dot_size = np.clip(25_000 / len(classification), 2, 40)
    dots = ax.scatter(x, y, dot_size, zone, linewidths=0, **_zone_colours(n_zones))

    def mark(is_marked: np.ndarray, label: str, **style: Any) -> None:
        if is_marked.any():
            ax.scatter(x[is_marked], y[is_marked], dot_size, linewidths=0.6, label=label, **style)
            ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=2, fontsize="small", frameon=False)

    mark(classification.uncertain.to_numpy(bool, na_value=False), "uncertain", facecolors="none", edgecolors="black")
    mark(np.isnan(zone), "unclassified", marker="x", color="grey")

    latitudes = y[np.abs(y) < 90]
    is_in_degrees = places.columns[1].lower().startswith("lat") and len(latitudes) > 0
    _label_map(ax, dots, n_zones, list(places.columns), np.mean(latitudes) if is_in_degrees else 0)
    return ax


def plot_raster(maps: xr.Dataset, n_zones: int, ax: "Axes | None") -> "Axes":
    """Draw the `zone` layer of a map, north up."""
    if "zone" not in getattr(maps, "data_vars", ()) or maps.sizes.get("zone_number", n_zones) != n_zones:
        raise ValueError("maps is not a map of these zones. Give the whole result of cube.dsm.zones(zones).")
    ax = axes_or_new(ax)
    coords = GridCoords.from_xarray(maps)
    west, south, east, north = coords.grid.bounds
    stride = math.ceil(max(coords.grid.shape) / MAX_DRAWN_SIDE)
    thinned = maps["zone"].transpose(*coords.dims)[::stride, ::stride]
    cells = coords.flip(thinned.to_numpy())
    image = ax.imshow(cells, extent=(west, east, south, north), interpolation="nearest", **_zone_colours(n_zones))
    latitude = (south + north) / 2 if coords.grid.crs.is_geographic else 0
    _label_map(ax, image, n_zones, coords.dims[::-1], latitude)
    return ax


def _zone_colours(n_zones: int) -> dict[str, Any]:
    """Return matplotlib's keywords that give each zone one colour."""
    from matplotlib import colormaps
    from matplotlib.colors import ListedColormap

    # The colour map's two ends are left out, since both are nearly black.
    colours = colormaps["turbo"](np.linspace(0.08, 0.92, n_zones))
    return {"cmap": ListedColormap(colours), "vmin": 0.5, "vmax": n_zones + 0.5}


def _label_map(ax: "Axes", artist: "ScalarMappable", n_zones: int, xy_names: Sequence[Any], latitude: float) -> None:
    """Add the labels and the colour bar, and set the aspect for this `latitude`, which is 0 for a projected map."""
    xlabel, ylabel = (escape_mathtext(str(name)) for name in xy_names)
    ax.set(xlabel=xlabel, ylabel=ylabel, title="Soil zones", aspect=aspect_at_latitude(latitude))
    ax.locator_params(nbins=5)
    ax.figure.colorbar(artist, ax=ax, ticks=range(1, n_zones + 1), label="Zone")
