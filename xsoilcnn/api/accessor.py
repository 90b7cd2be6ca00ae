"""The ``.dsm`` accessor. It keeps no state, and forwards to functions that take the Dataset first."""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

import pandas as pd
import xarray as xr

from xsoilcnn._core.storage import with_original_names
from xsoilcnn.api.feature_selection import select_features
from xsoilcnn.api.fit import fit
from xsoilcnn.api.maps import aoa, estimate, explain, predict, smear, totals, validate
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


def _as_method(
    function: Callable[Concatenate[xr.Dataset, Arguments], Result],
) -> Callable[Concatenate["DSMAccessor", Arguments], Result]:
    """Turn a function that takes a Dataset first into a method of the accessor, with the same docstring."""

    @wraps(function)
    def forward(self: "DSMAccessor", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return function(with_original_names(self._dataset), *args, **kwargs)

    return forward


@xr.register_dataset_accessor("dsm")
class DSMAccessor:
    """Digital soil mapping, as methods of any ``xarray.Dataset`` under ``.dsm``.

    Some methods are for a cube of predictors, such as `fit` and `predict`. Others are for a map that a model made,
    such as `totals`, or for the samples that `prepare` made, such as `train`.
    """

    def __init__(self, dataset: xr.Dataset) -> None:
        self._dataset = dataset

    # For a cube.
    fit = _as_method(fit)
    prepare = _as_method(prepare)
    predict = _as_method(predict)
    aoa = _as_method(aoa)
    explain = _as_method(explain)
    estimate = _as_method(estimate)
    convert = _as_method(convert)
    zones = _as_method(zones)

    # For a map.
    smear = _as_method(smear)
    totals = _as_method(totals)
    validate = _as_method(validate)
    to_cog = _as_method(to_cog)

    # For samples, as are the properties below.
    train = _as_method(train)
    select_features = _as_method(select_features)
    geodist = _as_method(geodist)

    @property
    def recipe(self) -> Recipe:
        """The record of how the samples were made."""
        return Recipe.from_dataset(self._dataset)

    @property
    def dropped(self) -> pd.DataFrame:
        """The points that were dropped, with their place, the reason, and any predictors at fault."""
        return Samples(self._dataset).dropped

    @property
    def quality(self) -> pd.DataFrame:
        """Each predictor's type, the points lost where it was missing, those lost to it alone, and a flag."""
        return Samples(self._dataset).quality
