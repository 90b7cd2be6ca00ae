"""The picture of a SHAP map."""

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from xsoilcnn._core.checks import as_integer
from xsoilcnn._core.display import aspect_at, escape_mathtext
from xsoilcnn.geo.coordinates import GridCoords

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LAYERS = ["shap", "dominant", "prediction", "reference"]
MAX_COLOURS = 9
# As a share of the colour scale. Less would be a blank panel.
FAINTEST_PLACE = 0.02


def plot_explanation(maps: xr.Dataset, *, top: int = 12) -> "Figure":
    """Draw the `top` layers of ``cube.dsm.explain`` on one scale, the dominant variable, and the prediction.

    Where the `reference` varies, as with a stack's kriging, one more panel shows that part of the map.
    """
    import matplotlib.pyplot as plt
    from matplotlib.colors import ListedColormap

    if not set(LAYERS) <= set(maps) or maps.shap.ndim != 3:
        raise ValueError("This draws the result of cube.dsm.explain(model). If that has times, select one.")
    as_integer("top", top)
    frame, maps = GridCoords.of(maps), maps[LAYERS].compute()
    shap, names = maps.shap.values, [escape_mathtext(str(name)) for name in maps["variable"].values]
    if np.isnan(shap).all():
        raise ValueError("No cell of this map has a prediction. Choose another extent, or a smaller stride.")
    shown = np.argsort(-np.nanmean(np.abs(shap), axis=(1, 2)), kind="stable")[:top]
    limit = np.nanquantile(np.abs(shap[shown]).max(axis=0), 0.98) or 1
    layers, place = [(shap[layer], names[layer]) for layer in shown], (maps.reference - maps.reference.mean()).values
    if np.nanmax(np.abs(place)) > FAINTEST_PLACE * limit:
        layers.append((place, "(place: kriging, gaps)"))
    west, south, east, north = frame.grid.bounds
    aspect = aspect_at((south + north) / 2) if frame.grid.crs.is_geographic else 1
    columns = min(len(layers), 3 if len(layers) <= 9 else 4)
    rows, shape = -(-len(layers) // columns), np.clip(aspect * (north - south) / (east - west), 0.3, 1.5)
    heights = [0.4 + rows * (0.3 + shape * 7.5 / max(columns, 3)), 0.5 + 3 * shape]
    figure = plt.figure(figsize=(9, sum(heights)), layout="constrained")
    halves = figure.add_gridspec(2, 1, height_ratios=heights)
    upper, lower = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])

    def draw(ax: Any, values: np.ndarray, title: str, **colours: Any) -> Any:
        ax.set(xticks=[], yticks=[])
        ax.set_title(title, fontsize="medium")
        return ax.imshow(frame.flip(values), aspect=aspect * frame.grid.cell_height / frame.grid.cell_width, **colours)

    panels = [upper.add_subplot(rows, columns, n + 1) for n in range(len(layers))]
    for ax, layer in zip(panels, layers, strict=True):
        image = draw(ax, *layer, cmap="RdBu_r", vmin=-limit, vmax=limit)
    upper.colorbar(image, ax=panels, label=escape_mathtext(maps.shap.long_name), extend="both", shrink=0.8, aspect=30)

    left, right = lower.subplots(1, 2)
    dominant = maps.dominant.values
    present, counts = np.unique(dominant[~np.isnan(dominant)].astype(int), return_counts=True)
    named = present[np.argsort(-counts, kind="stable")][:MAX_COLOURS]
    labels = [names[layer] for layer in named] + ["others"] * (len(present) > len(named))
    codes = np.select([np.isnan(dominant), *(dominant == layer for layer in named)], [np.nan, *range(len(named))], 9)
    palette = ListedColormap([f"C{n}" for n in (0, 1, 2, 3, 4, 5, 6, 8, 9, 7)][: len(labels)])
    image = draw(left, codes, "Dominant variable", cmap=palette, clim=(-0.5, len(labels) - 0.5), interpolation="none")
    lower.colorbar(image, ax=left, shrink=0.9).set_ticks(range(len(labels)), labels=labels)
    image = draw(right, maps.prediction.values, escape_mathtext(maps.prediction.long_name), cmap="YlOrBr")
    units = maps.prediction.units
    lower.colorbar(image, ax=right, label="" if units == "unknown" else escape_mathtext(units), shrink=0.9)
    return figure
