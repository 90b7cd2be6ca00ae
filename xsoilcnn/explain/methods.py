"""The importance methods by name, and the function that runs one."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import xarray as xr

from xsoilcnn._core.checks import require_known
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.explain.ale import ALE
from xsoilcnn.explain.blocks import Strata
from xsoilcnn.explain.context import Context, Occlusion
from xsoilcnn.explain.loading import Rows
from xsoilcnn.explain.permutation import Permutation
from xsoilcnn.explain.refit import Refit
from xsoilcnn.explain.results import Importance
from xsoilcnn.explain.runner import ImportanceRunner, Method
from xsoilcnn.explain.sage import SAGE
from xsoilcnn.explain.shap import SHAP
from xsoilcnn.explain.variables import Groups

METHODS = {
    method.name.lower(): method for method in (Permutation(), Context(), Occlusion(), SHAP(), SAGE(), Refit(), ALE())
}


def as_method(method: str | Method, options: Mapping[str, Any]) -> Method:
    """Return the method with this name, or a copy of this method, with `options` set."""
    if isinstance(method, str):
        require_known([method], METHODS, "method")
        method = METHODS[method]
    if not isinstance(method, Method):
        raise TypeError(f"method must be a name such as 'permutation', or an object such as xs.SHAP(), not {method!r}.")
    require_known(options, [field.name for field in fields(method)], f"option of {method.name}:")
    return replace(method, **options)


def importance(
    fitted: FittedModel,
    method: Method,
    samples: xr.Dataset | None,
    groups: Groups,
    rows: Rows | None,
    target: str,
    blocks: Strata | None,
    progress: bool | None,
) -> Importance:
    """Measure an importance. `Model.importance` describes the arguments."""
    variables = method.variables(fitted, groups)
    method = method.resolve(fitted.final, variables)
    runner = ImportanceRunner(method, fitted, samples, variables, rows, target, blocks, progress)
    return method.measure(runner)
