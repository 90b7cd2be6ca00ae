"""The layout of a samples Dataset: writing it, and reading its parts back."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from xsoilcnn._core.checks import join_names, require_known
from xsoilcnn._core.formats import reporting_damage
from xsoilcnn._core.storage import with_original_names
from xsoilcnn.cube.predictors import Predictor
from xsoilcnn.cube.tiles import central
from xsoilcnn.samples.points import Points
from xsoilcnn.samples.recipe import RECIPE_ATTRIBUTE, Recipe
from xsoilcnn.tables.cells import as_text
from xsoilcnn.tables.names import spelling

DROPPED_ATTRIBUTE, QUALITY_ATTRIBUTE = "xsoilcnn_dropped", "xsoilcnn_quality"
PATCH_DIMS = ("sample", "predictor", "patch_y", "patch_x")
OWN_NAMES = {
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


def sample_ids(table: pd.DataFrame) -> np.ndarray:
    """The table's index if it tells rows apart, and otherwise their positions."""
    index = table.index
    usable = index.is_unique and index.inferred_type in {"integer", "string"} and not index.hasnans
    return index.to_numpy() if usable else np.arange(len(table))


def assemble_samples(
    patches: np.ndarray | da.Array,
    points: Points,
    observed: np.ndarray,
    kept: np.ndarray,
    recipe: Recipe,
    own_coords: Mapping[str, np.ndarray],
) -> xr.Dataset:
    """Lay out the `kept` rows of `points` and `observed`, whose patches and `own_coords` are given."""
    table = points.table[kept]
    renamed = _free_names(table.columns)
    recipe = replace(recipe, renamed=renamed)
    offsets = np.arange(patches.shape[-1]) - patches.shape[-1] // 2
    along_sample = {"sample": sample_ids(points.table)[kept], "x": points.x[kept], "y": points.y[kept]}
    along_sample |= own_coords
    for name in table.columns.difference(recipe.targets, sort=False):
        along_sample[renamed.get(name, name)] = _storable(table[name])
    coords = {name: xr.Variable("sample", values) for name, values in along_sample.items()} | {
        "predictor": xr.Variable("predictor", np.array([p.name for p in recipe.predictors], object)),
        "predictor_type": xr.Variable("predictor", np.array([p.type for p in recipe.predictors], object)),
        "patch_y": xr.Variable("patch_y", offsets, {"long_name": "cells south of the centre"}),
        "patch_x": xr.Variable("patch_x", offsets, {"long_name": "cells east of the centre"}),
    }
    targets = {
        renamed.get(name, name): xr.Variable("sample", values, {"units": units})
        for name, units, values in zip(recipe.targets, recipe.units, observed[kept].T, strict=True)
    }
    samples = xr.Dataset({"patches": (PATCH_DIMS, patches)} | targets, coords, {RECIPE_ATTRIBUTE: recipe.to_json()})
    for variable in samples.variables.values():
        # With this, to_netcdf writes checksums.
        variable.encoding = {"fletcher32": True} if variable.dtype.kind != "O" else {}
    return samples


class Samples:
    """A samples Dataset, read as arrays. Users may have selected rows or predictors, or stored it."""

    def __init__(self, dataset: xr.Dataset) -> None:
        self.recipe = Recipe.of(dataset)
        self._dataset = with_original_names(dataset)
        if not set(PATCH_DIMS) <= set(dataset.dims):
            raise ValueError(
                f"Samples need the dimensions {join_names(PATCH_DIMS)}. Select with a list, as in "
                "samples.isel(sample=[0]), to keep one."
            )
        cells = ("grid_row", "grid_column") if self.recipe.resolution else ()
        if lost := [name for name in ("patches", "sample", "predictor", "x", "y", *cells) if name not in dataset]:
            raise ValueError(f"The samples have lost {join_names(lost)}. Restore them, or prepare them again.")
        by_name = {predictor.name: predictor for predictor in self.recipe.predictors}
        names = dataset["predictor"].values.tolist()
        require_known(names, by_name, "predictor")
        self.predictors = tuple(by_name[name] for name in names)
        self.ids, self.x, self.y = (dataset[name].values for name in ("sample", "x", "y"))
        self.window = dataset.sizes["patch_y"]
        self.windows = tuple(sorted({min(window, self.window) for window in self.recipe.windows}))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def columns(self) -> list[str]:
        on_sample = [str(key) for key, value in self._dataset.variables.items() if value.dims == ("sample",)]
        return [*on_sample, *self.recipe.renamed]

    def column(self, name: str) -> np.ndarray:
        """A column of the points, by the name that it had there."""
        if name not in self.columns:
            name = spelling(name, sorted(set(self.columns) - set(self.recipe.renamed.values())))
        require_known([name], self.columns, "column")
        return self._dataset[self.recipe.renamed.get(name, name)].values

    @property
    def dropped(self) -> pd.DataFrame:
        return self._table(DROPPED_ATTRIBUTE, "sample")

    @property
    def quality(self) -> pd.DataFrame:
        return self._table(QUALITY_ATTRIBUTE, "predictor")

    def _table(self, attribute: str, index: str) -> pd.DataFrame:
        with reporting_damage(f"The samples' attribute {attribute}", ValueError):
            return pd.DataFrame(json.loads(self._dataset.attrs[attribute])).set_index(index)

    @property
    def observed(self) -> np.ndarray:
        """The targets in native units, as (sample, target)."""
        return np.column_stack([self.column(name) for name in self.recipe.targets]).astype(np.float64)

    @property
    def cells(self) -> np.ndarray | None:
        """Each sample's raster row and column, unless the samples came from a table."""
        if self.recipe.resolution is None:
            return None
        return np.column_stack([self._dataset[name].values for name in ("grid_row", "grid_column")])

    @property
    def dates(self) -> np.ndarray | None:
        """A number for each sample's date, if its predictors depend on one."""
        if self.recipe.time is None:
            return None
        from_cube = self.recipe.resolution is not None
        return pd.factorize(self._dataset["time_step"].values if from_cube else self.column(self.recipe.time))[0]

    @property
    def cell_centres(self) -> pd.DataFrame:
        """Where, and when, on their cube the samples were read. A table has no such columns."""
        cells, cell, origin = self.cells, self.recipe.resolution, self.recipe.origin
        if cells is None or cell is None or origin is None:
            return pd.DataFrame(index=range(len(self)))
        x, y = origin[0] + (cells[:, 1] + 0.5) * cell.width, origin[1] - (cells[:, 0] + 0.5) * cell.height
        return pd.DataFrame(
            {"x": x, "y": y} | ({"time": self._dataset["step_time"].values} if self.recipe.time else {})
        )

    @property
    def places(self) -> np.ndarray:
        """(sample, 2): where a model sees the samples. That is their cell's centre, so that they agree with the map."""
        centres = self.cell_centres
        return centres[["x", "y"]].to_numpy() if "x" in centres else np.column_stack([self.x, self.y])

    @property
    def centres(self) -> np.ndarray:
        """Load the raw (sample, predictor) values of the centre cells."""
        return self.patches(self.predictors, 1)[:, :, 0, 0]

    def patches(self, predictors: Sequence[Predictor], window: int) -> np.ndarray:
        """Load raw (sample, predictor, y, x) patches, in the order of `predictors`."""
        own = {predictor.name: predictor for predictor in self.predictors}
        require_predictors(predictors, own, "The samples lack")
        if window > self.window:
            raise ValueError(
                f"A window of {window} cells is needed, but the samples hold {self.window}. "
                f"Prepare them again with windows=({window},) or larger."
            )
        crop = central(self.window, window)
        selected = self._dataset["patches"].isel(patch_y=crop, patch_x=crop)
        names = [predictor.name for predictor in predictors]
        selected = selected if names == list(own) else selected.sel(predictor=names)
        if mixed := [wanted.name for wanted in predictors if bool(wanted.labels) != bool(own[wanted.name].labels)]:
            raise ValueError(
                f"The classes of {join_names(mixed)} are text on one side and numbers on the other. "
                "Give them to the model in the form that it was trained on."
            )
        return np.ascontiguousarray(selected.transpose(*PATCH_DIMS).values, np.float32)


def require_predictors(needed: Iterable[Predictor], present: Iterable[str], subject: str) -> None:
    present = list(present)
    missing = [predictor.name for predictor in needed if predictor.name not in present]
    if missing:
        raise ValueError(
            f"{subject} the model's predictors {join_names(missing)}. Predictors match by name, so add or "
            f"rename them. Present are: {join_names(present)}."
        )


def _free_names(columns: Iterable[str]) -> dict[str, str]:
    """New names for columns that clash with the layout, or that Zarr and NetCDF cannot hold as coordinates.

    Case is ignored, since it is by the file systems that Zarr stores may lie on.
    """
    columns = list(columns)
    taken, renamed = set(OWN_NAMES), {}
    for column in columns:
        name = re.sub(r"[\s/\\]+", "_", re.sub(r"^[\W_]+", "", column)) or "column"
        while name.lower() in taken or (name != column and name in columns):
            name += "_column"
        taken.add(name.lower())
        if name != column:
            renamed[column] = name
    return renamed


def _storable(column: pd.Series) -> np.ndarray:
    """The column in a type that survives Zarr and NetCDF."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = pd.Series(np.asarray(column))
    if column.dtype.kind == "M" and not isinstance(column.dtype, np.dtype):
        column = pd.to_datetime(column.astype(object), utc=True).dt.tz_convert(None)
    if column.dtype.kind in "biuf" and column.hasnans:
        return column.to_numpy(np.float64, na_value=np.nan)
    return column.to_numpy() if column.dtype.kind in "biufMm" else as_text(column).to_numpy(object)
