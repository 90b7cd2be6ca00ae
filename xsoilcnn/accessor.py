"""The ``.dsm`` accessor. It keeps no state, and forwards to functions that take the Dataset first."""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

import pandas as pd
import xarray as xr

from xsoilcnn.model import predict
from xsoilcnn.run import train
from xsoilcnn.samples import screening
from xsoilcnn.samples.prepare import prepare
from xsoilcnn.samples.recipe import Recipe
from xsoilcnn.workflow import fit

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _method(
    function: Callable[Concatenate[xr.Dataset, Arguments], Result],
) -> Callable[Concatenate["DSMAccessor", Arguments], Result]:
    @wraps(function)
    def forward(self: "DSMAccessor", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return function(self._dataset, *args, **kwargs)

    return forward


@xr.register_dataset_accessor("dsm")
class DSMAccessor:
    """Digital soil mapping: `fit`, `prepare` and `predict` on a cube, and the rest on samples."""

    def __init__(self, dataset: xr.Dataset) -> None:
        self._dataset = dataset

    fit = _method(fit)
    prepare = _method(prepare)
    predict = _method(predict)
    train = _method(train)

    @property
    def recipe(self) -> Recipe:
        """How the samples were made."""
        return Recipe.of(self._dataset)

    @property
    def dropped(self) -> pd.DataFrame:
        """The points that were dropped, with their place, the reason, and any predictors at fault."""
        return screening.dropped(self._dataset)

    @property
    def quality(self) -> pd.DataFrame:
        """Per predictor: its type, the points lost where it was missing, those lost to it alone, and a flag."""
        return screening.quality(self._dataset)
