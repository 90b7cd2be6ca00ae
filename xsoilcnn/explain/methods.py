"""The methods by name, and the one way into them."""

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

METHODS = {kind.name.lower(): kind for kind in (Permutation(), Context(), Occlusion(), SHAP(), SAGE(), Refit(), ALE())}


def as_method(method: str | Method, options: Mapping[str, Any]) -> Method:
    if isinstance(method, str):
        require_known([method], METHODS, "method")
        method = METHODS[method]
    if not isinstance(method, Method):
        raise TypeError(f"method must be a name such as 'permutation', or an object such as xs.SHAP(), not {method!r}.")
    require_known(options, [field.name for field in fields(method)], f"option of {method.name}:")
    return replace(method, **options)


def importance(
    ensemble: FittedModel,
    method: Method,
    samples: xr.Dataset | None,
    groups: Groups,
    rows: Rows | None,
    target: str,
    blocks: Strata | None,
    progress: bool | None,
) -> Importance:
    variables = method.variables(ensemble, groups)
    method = method.settled(ensemble.final, variables)
    return method.measure(ImportanceRunner(method, ensemble, samples, variables, rows, target, blocks, progress))
