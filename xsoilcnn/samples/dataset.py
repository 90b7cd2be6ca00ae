"""The layout of a samples Dataset: writing it, and reading its parts back."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from affine import Affine

from xsoilcnn._core.checks import join_names, require_known
from xsoilcnn._core.formats import reporting_damage
from xsoilcnn._core.storage import with_original_names
from xsoilcnn.cube.predictors import Predictor
from xsoilcnn.cube.tiles import central_slice
from xsoilcnn.geo.grid import cell_centres
from xsoilcnn.samples.points import Points
from xsoilcnn.samples.recipe import RECIPE_ATTRIBUTE, Recipe
from xsoilcnn.tables.cells import as_text
from xsoilcnn.tables.names import find_column

DROPPED_ATTRIBUTE = "xsoilcnn_dropped"
QUALITY_ATTRIBUTE = "xsoilcnn_quality"
PATCH_DIMS = ("sample", "predictor", "patch_y", "patch_x")
# The layout's names, which a column of the points cannot keep.
RESERVED_NAMES = {
    *PATCH_DIMS,
    "patches",
    "predictor_type",
    "x",
    "y",
    "grid_row",
    "grid_column",
    "time_step",
    "step_time",
    "snap_distance",
}


class Samples:
    """A samples Dataset, read as arrays. Users may have selected rows or predictors from it, or stored it.

    Attributes
    ----------
    recipe : Recipe
        How the samples were made.
    predictors : tuple of Predictor
        Those of the recipe's predictors that the Dataset still has, in its order.
    ids, x, y : ndarray of shape (n_samples,)
        Each sample's label and coordinates.
    window : int
        The side of the patches.
    windows : tuple of int
        The recipe's windows, cut down to `window`.
    """

    def __init__(self, dataset: xr.Dataset) -> None:
        self.recipe = Recipe.from_dataset(dataset)
        self._dataset = with_original_names(dataset)
        _require_layout(dataset, self.recipe)
        by_name = {predictor.name: predictor for predictor in self.recipe.predictors}
        names = dataset["predictor"].values.tolist()
        require_known(names, by_name, "predictor")
        self.predictors = tuple(by_name[name] for name in names)
        self.ids = dataset["sample"].values
        self.x = dataset["x"].values
        self.y = dataset["y"].values
        self.window = dataset.sizes["patch_y"]
        self.windows = tuple(sorted({min(window, self.window) for window in self.recipe.windows}))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def columns(self) -> list[str]:
        """The names that `column` takes."""
        on_sample = [str(name) for name, variable in self._dataset.variables.items() if variable.dims == ("sample",)]
        return [*on_sample, *self.recipe.renamed]

    def column(self, name: str) -> np.ndarray:
        """Return a column of the points, by the name that it had there."""
        if name not in self.columns:
            original_names = set(self.columns) - set(self.recipe.renamed.values())
            name = find_column(name, sorted(original_names))
        require_known([name], self.columns, "column")
        return self._dataset[self.recipe.renamed.get(name, name)].values

    @property
    def observed(self) -> np.ndarray:
        """The targets in native units, with shape (n_samples, n_targets)."""
        return np.column_stack([self.column(name) for name in self.recipe.targets]).astype(np.float64)

    @property
    def dropped(self) -> pd.DataFrame:
        """The points that were lost in preparation, and why."""
        return self._read_table(DROPPED_ATTRIBUTE, index="sample")

    @property
    def quality(self) -> pd.DataFrame:
        """Each predictor's type, the points that it cost, and a flag."""
        return self._read_table(QUALITY_ATTRIBUTE, index="predictor")

    @property
    def cells(self) -> np.ndarray | None:
        """Each sample's row and column on the cube's grid; None for samples from a table."""
        if self.recipe.resolution is None:
            return None
        return np.column_stack([self._dataset["grid_row"].values, self._dataset["grid_column"].values])

    @property
    def date_codes(self) -> np.ndarray | None:
        """A number for each sample's date; None if the predictors do not depend on the date."""
        if self.recipe.time is None:
            return None
        is_from_cube = self.recipe.resolution is not None
        dates = self._dataset["time_step"].values if is_from_cube else self.column(self.recipe.time)
        return pd.factorize(dates)[0]

    @property
    def cell_centres(self) -> pd.DataFrame:
        """The x, y and any time at which the samples were read from their cube. From a table, it has no columns."""
        cells = self.cells
        resolution = self.recipe.resolution
        if cells is None or resolution is None or self.recipe.origin is None:
            return pd.DataFrame(index=range(len(self)))
        west, north = self.recipe.origin
        transform = Affine(resolution.width, 0, west, 0, -resolution.height, north)
        x, y = cell_centres(transform, cells[:, 0], cells[:, 1])
        centres = pd.DataFrame({"x": x, "y": y})
        if self.recipe.time:
            centres["time"] = self._dataset["step_time"].values
        return centres

    @property
    def places(self) -> np.ndarray:
        """The coordinates that a model is given, with shape (n_samples, 2).

        From a cube, they are those of the cells' centres, so that predictions at the samples agree with the map.
        """
        centres = self.cell_centres
        return centres[["x", "y"]].to_numpy() if "x" in centres else np.column_stack([self.x, self.y])

    @property
    def centres(self) -> np.ndarray:
        """The raw values of the centre cells, loaded, with shape (n_samples, n_predictors)."""
        return self.patches(self.predictors, 1)[:, :, 0, 0]

    def patches(self, predictors: Sequence[Predictor], window: int) -> np.ndarray:
        """Load raw patches of shape (n_samples, n_predictors, window, window), in the order of `predictors`."""
        present = {predictor.name: predictor for predictor in self.predictors}
        require_predictors(predictors, present, "The samples lack")
        if window > self.window:
            raise ValueError(
                f"A window of {window} cells is needed, but the samples hold {self.window}. "
                f"Prepare them again with windows=({window},) or larger."
            )
        mixed = [wanted.name for wanted in predictors if bool(wanted.labels) != bool(present[wanted.name].labels)]
        if mixed:
            raise ValueError(
                f"The classes of {join_names(mixed)} are text on one side and numbers on the other. "
                "Give them to the model in the form that it was trained on."
            )
        crop = central_slice(self.window, window)
        patches = self._dataset["patches"].isel(patch_y=crop, patch_x=crop)
        names = [predictor.name for predictor in predictors]
        if names != list(present):
            patches = patches.sel(predictor=names)
        return np.ascontiguousarray(patches.transpose(*PATCH_DIMS).values, np.float32)

    def _read_table(self, attribute: str, index: str) -> pd.DataFrame:
        with reporting_damage(f"The samples' attribute {attribute}", ValueError):
            return pd.DataFrame(json.loads(self._dataset.attrs[attribute])).set_index(index)


def require_predictors(needed: Iterable[Predictor], present: Iterable[str], subject: str) -> None:
    """Refuse data that lack a model's predictors. `subject` begins the message, as in "The cube lacks"."""
    present = list(present)
    missing = [predictor.name for predictor in needed if predictor.name not in present]
    if missing:
        raise ValueError(
            f"{subject} the model's predictors {join_names(missing)}. Predictors match by name, so add or "
            f"rename them. Present are: {join_names(present)}."
        )


def assemble_samples(
    patches: np.ndarray | da.Array,
    points: Points,
    observed: np.ndarray,
    is_kept: np.ndarray,
    recipe: Recipe,
    cell_coords: Mapping[str, np.ndarray],
) -> xr.Dataset:
    """Lay out a samples Dataset.

    `points` and `observed` have all rows. `patches` and `cell_coords` have only those in `is_kept`.
    """
    table = points.table[is_kept]
    renamed = _replacement_names(table.columns)
    recipe = replace(recipe, renamed=renamed)

    by_sample = {"sample": sample_ids(points.table)[is_kept], "x": points.x[is_kept], "y": points.y[is_kept]}
    by_sample |= cell_coords
    for name in table.columns.difference(recipe.targets, sort=False):
        by_sample[renamed.get(name, name)] = _as_storable(table[name])
    coords = {name: xr.Variable("sample", values) for name, values in by_sample.items()}

    names = [predictor.name for predictor in recipe.predictors]
    types = [predictor.type for predictor in recipe.predictors]
    coords["predictor"] = xr.Variable("predictor", np.array(names, object))
    coords["predictor_type"] = xr.Variable("predictor", np.array(types, object))
    window = patches.shape[-1]
    offsets = np.arange(window) - window // 2
    coords["patch_y"] = xr.Variable("patch_y", offsets, {"long_name": "cells south of the centre"})
    coords["patch_x"] = xr.Variable("patch_x", offsets, {"long_name": "cells east of the centre"})

    data_vars = {"patches": xr.Variable(PATCH_DIMS, patches)}
    for name, units, values in zip(recipe.targets, recipe.units, observed[is_kept].T, strict=True):
        data_vars[renamed.get(name, name)] = xr.Variable("sample", values, {"units": units})

    samples = xr.Dataset(data_vars, coords, {RECIPE_ATTRIBUTE: recipe.to_json()})
    for variable in samples.variables.values():
        # With this, to_netcdf writes checksums.
        variable.encoding = {"fletcher32": True} if variable.dtype.kind != "O" else {}
    return samples


def sample_ids(table: pd.DataFrame) -> np.ndarray:
    """Return the table's index if it tells the rows apart, and otherwise their positions."""
    index = table.index
    is_usable = index.is_unique and index.inferred_type in {"integer", "string"} and not index.hasnans
    return index.to_numpy() if is_usable else np.arange(len(table))


def _require_layout(dataset: xr.Dataset, recipe: Recipe) -> None:
    if not set(PATCH_DIMS) <= set(dataset.dims):
        raise ValueError(
            f"Samples need the dimensions {join_names(PATCH_DIMS)}. Select with a list, as in "
            "samples.isel(sample=[0]), to keep one."
        )
    needed = ["patches", "sample", "predictor", "x", "y"]
    if recipe.resolution:
        needed += ["grid_row", "grid_column"]
    lost = [name for name in needed if name not in dataset]
    if lost:
        raise ValueError(f"The samples have lost {join_names(lost)}. Restore them, or prepare them again.")


def _replacement_names(columns: Iterable[str]) -> dict[str, str]:
    """Return new names for the columns that clash with the layout, or that Zarr and NetCDF cannot hold.

    Names that differ only in case clash too, as they do on some file systems that a Zarr store may lie on.
    """
    columns = list(columns)
    taken = set(RESERVED_NAMES)
    renamed = {}
    for column in columns:
        without_leading_signs = re.sub(r"^[\W_]+", "", column)
        name = re.sub(r"[\s/\\]+", "_", without_leading_signs) or "column"
        while name.lower() in taken or (name != column and name in columns):
            name += "_column"
        taken.add(name.lower())
        if name != column:
            renamed[column] = name
    return renamed


def _as_storable(column: pd.Series) -> np.ndarray:
    """Convert a column to a type that survives Zarr and NetCDF."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = pd.Series(np.asarray(column))
    if column.dtype.kind == "M" and not isinstance(column.dtype, np.dtype):
        # Dates with a time zone, or in one of pandas' own types.
        column = pd.to_datetime(column.astype(object), utc=True).dt.tz_convert(None)
    if column.dtype.kind in "biuf" and column.hasnans:
        return column.to_numpy(np.float64, na_value=np.nan)
    if column.dtype.kind in "biufMm":
        return column.to_numpy()
    return as_text(column).to_numpy(object)
