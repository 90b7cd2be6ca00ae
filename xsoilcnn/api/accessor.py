"""The ``.dsm`` accessor. It keeps no state, and forwards to functions that take the Dataset first."""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

import pandas as pd
import xarray as xr

from xsoilcnn._core.storage import with_original_names
from xsoilcnn.api.feature_selection import select_features
from xsoilcnn.api.fit import fit
from xsoilcnn.api.maps import aoa, estimate, explain, predict, smear, totals
from xsoilcnn.api.run import train
from xsoilcnn.api.zoning import zones
from xsoilcnn.cube.conversion import convert
from xsoilcnn.folds.geodist import geodist
from xsoilcnn.mapping.export import to_cog
from xsoilcnn.samples.dataset import Samples
from xsoilcnn.samples.prepare import prepare
from xsoilcnn.samples.recipe import Recipe

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _method(
    function: Callable[Concatenate[xr.Dataset, Arguments], Result],
) -> Callable[Concatenate["DSMAccessor", Arguments], Result]:
    @wraps(function)
    def forward(self: "DSMAccessor", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return function(with_original_names(self._dataset), *args, **kwargs)

    return forward


@xr.register_dataset_accessor("dsm")
class DSMAccessor:
    """Digital soil mapping: methods for cubes, then for maps, then for samples."""

    def __init__(self, dataset: xr.Dataset) -> None:
        self._dataset = dataset

    fit = _method(fit)
    prepare = _method(prepare)
    predict = _method(predict)
    aoa = _method(aoa)
    explain = _method(explain)
    estimate = _method(estimate)
    convert = _method(convert)
    zones = _method(zones)
    smear = _method(smear)
    totals = _method(totals)
    to_cog = _method(to_cog)
    train = _method(train)
    select_features = _method(select_features)
    geodist = _method(geodist)

    @property
    def recipe(self) -> Recipe:
        """How the samples were made."""
        return Recipe.of(self._dataset)

    @property
    def dropped(self) -> pd.DataFrame:
        """The points that were dropped, with their place, the reason, and any predictors at fault."""
        return Samples(self._dataset).dropped

    @property
    def quality(self) -> pd.DataFrame:
        """Per predictor: its type, the points lost where it was missing, those lost to it alone, and a flag."""
        return Samples(self._dataset).quality
