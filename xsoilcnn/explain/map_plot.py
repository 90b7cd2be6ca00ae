"""The picture of a SHAP map."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from xsoilcnn._core.checks import as_integer
from xsoilcnn._core.display import aspect_at_latitude, escape_mathtext
from xsoilcnn.geo.coordinates import GridCoords

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure
    from matplotlib.image import AxesImage

REQUIRED_LAYERS = ["shap", "dominant", "prediction", "reference"]
# Matplotlib's ten colours for the dominant variables. Grey comes last, for all the others.
DOMINANT_COLOURS = ["C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9", "C7"]
MAX_NAMED_VARIABLES = len(DOMINANT_COLOURS) - 1
# The colour scale ends at this quantile of the cells' largest values, so that a few extremes do not wash it out.
COLOUR_LIMIT_QUANTILE = 0.98
# A reference that varies by less than this share of the colour scale would give a blank panel.
MIN_PLACE_SHARE = 0.02


def plot_explanation(maps: xr.Dataset, *, top: int = 12) -> "Figure":
    """Draw the layers of a SHAP map on one colour scale, with the dominant variable and the prediction.

    Where the `reference` varies, as with a stack's kriging, one more panel shows that part of the map.

    Parameters
    ----------
    maps : xarray.Dataset
        The result of ``cube.dsm.explain``. If it has times, select one first.
    top : int, default 12
        The number of variables to show, from the largest mean absolute value down.

    Returns
    -------
    matplotlib.figure.Figure
        A new figure.
    """
    if not set(REQUIRED_LAYERS) <= set(maps) or maps.shap.ndim != 3:
        raise ValueError("This draws the result of cube.dsm.explain(model). If that has times, select one.")
    as_integer("top", top)
    coords = GridCoords.from_xarray(maps)
    maps = maps[REQUIRED_LAYERS].compute()
    if np.isnan(maps.shap.values).all():
        raise ValueError("No cell of this map has a prediction. Choose another extent, or a smaller stride.")
    names = [escape_mathtext(str(name)) for name in maps["variable"].values]
    layers, limit = _choose_layers(maps, names, top)

    max_columns = 3 if len(layers) <= 9 else 4
    n_columns = min(len(layers), max_columns)
    n_rows = math.ceil(len(layers) / n_columns)
    figure, upper, lower = _new_figure(coords, n_rows, n_columns)

    panels = [upper.add_subplot(n_rows, n_columns, number + 1) for number in range(len(layers))]
    for ax, (title, values) in zip(panels, layers, strict=True):
        image = _draw_layer(ax, coords, values, title, cmap="RdBu_r", vmin=-limit, vmax=limit)
    upper.colorbar(image, ax=panels, label=escape_mathtext(maps.shap.long_name), extend="both", shrink=0.8, aspect=30)

    left, right = lower.subplots(1, 2)
    _draw_dominant(lower, left, coords, maps.dominant.values, names)
    _draw_prediction(lower, right, coords, maps.prediction)
    return figure


def _choose_layers(maps: xr.Dataset, names: list[str], top: int) -> tuple[list[tuple[str, np.ndarray]], float]:
    """Return the title and the values of each layer to draw, and the limit of their common colour scale."""
    shap = maps.shap.values
    importance = np.nanmean(np.abs(shap), axis=(1, 2))
    top_variables = np.argsort(-importance, kind="stable")[:top]
    largest_by_cell = np.abs(shap[top_variables]).max(axis=0)
    limit = np.nanquantile(largest_by_cell, COLOUR_LIMIT_QUANTILE) or 1
    layers = [(names[variable], shap[variable]) for variable in top_variables]
    place_effect = (maps.reference - maps.reference.mean()).values
    if np.nanmax(np.abs(place_effect)) > MIN_PLACE_SHARE * limit:
        layers.append(("(place: kriging, gaps)", place_effect))
    return layers, limit


def _new_figure(coords: GridCoords, n_rows: int, n_columns: int) -> "tuple[Figure, SubFigure, SubFigure]":
    """Return a figure, its upper part for a grid of SHAP layers, and its lower part for two more maps."""
    import matplotlib.pyplot as plt

    west, south, east, north = coords.grid.bounds
    height_to_width = np.clip(_axis_aspect(coords) * (north - south) / (east - west), 0.3, 1.5)
    # In inches, with room for the titles.
    panel_height = 0.3 + height_to_width * 7.5 / max(n_columns, 3)
    heights = [0.4 + n_rows * panel_height, 0.5 + 3 * height_to_width]
    figure = plt.figure(figsize=(9, sum(heights)), layout="constrained")
    layout = figure.add_gridspec(2, 1, height_ratios=heights)
    return figure, figure.add_subfigure(layout[0]), figure.add_subfigure(layout[1])


def _axis_aspect(coords: GridCoords) -> float:
    """Return the length on the ground of one unit of y, relative to one unit of x."""
    if not coords.grid.crs.is_geographic:
        return 1
    _, south, _, north = coords.grid.bounds
    return aspect_at_latitude((south + north) / 2)


def _draw_layer(ax: "Axes", coords: GridCoords, values: np.ndarray, title: str, **style: Any) -> "AxesImage":
    ax.set(xticks=[], yticks=[])
    ax.set_title(title, fontsize="medium")
    cell_aspect = _axis_aspect(coords) * coords.grid.cell_height / coords.grid.cell_width
    return ax.imshow(coords.flip(values), aspect=cell_aspect, **style)


def _draw_dominant(figure: "SubFigure", ax: "Axes", coords: GridCoords, dominant: np.ndarray, names: list[str]) -> None:
    """Colour each cell by its dominant variable. The most frequent variables are named, and the rest share a colour."""
    from matplotlib.colors import ListedColormap

    has_value = ~np.isnan(dominant)
    variables, n_cells = np.unique(dominant[has_value].astype(int), return_counts=True)
    named_variables = variables[np.argsort(-n_cells, kind="stable")][:MAX_NAMED_VARIABLES]
    labels = [names[variable] for variable in named_variables]
    if len(variables) > len(named_variables):
        labels.append("others")

    colour_numbers = np.where(has_value, MAX_NAMED_VARIABLES, np.nan)
    for number, variable in enumerate(named_variables):
        colour_numbers[dominant == variable] = number
    palette = ListedColormap(DOMINANT_COLOURS[: len(labels)])
    limits = (-0.5, len(labels) - 0.5)
    image = _draw_layer(
        ax, coords, colour_numbers, "Dominant variable", cmap=palette, clim=limits, interpolation="none"
    )
    figure.colorbar(image, ax=ax, shrink=0.9).set_ticks(range(len(labels)), labels=labels)


def _draw_prediction(figure: "SubFigure", ax: "Axes", coords: GridCoords, prediction: xr.DataArray) -> None:
    image = _draw_layer(ax, coords, prediction.values, escape_mathtext(prediction.long_name), cmap="YlOrBr")
    label = "" if prediction.units == "unknown" else escape_mathtext(prediction.units)
    figure.colorbar(image, ax=ax, label=label, shrink=0.9)
