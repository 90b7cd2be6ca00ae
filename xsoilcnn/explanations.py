"""What users call on a cube to see why a model predicts what it does."""

from typing import Any

import xarray as xr

from xsoilcnn._checks import whole_number
from xsoilcnn.explain.maps import map_shap
from xsoilcnn.explain.shap import SHAP
from xsoilcnn.explain.variables import Groups
from xsoilcnn.mapping.request import Request, TileSize
from xsoilcnn.model import Model, ensemble_of
from xsoilcnn.samples.recipe import Edge
from xsoilcnn.training.catalogue import model_bands


def explain(
    cube: xr.Dataset,
    model: Model,
    method: SHAP | str = "shap",
    *,
    groups: Groups = None,
    samples: xr.Dataset | None = None,
    target: str | None = None,
    extent: Any = None,
    stride: int = 1,
    tile_size: TileSize = None,
    edge: Edge | None = None,
    probe: bool = True,
    **options: Any,
) -> xr.Dataset:
    """Map SHAP values, lazily. ``xs.plot_explanation`` draws the result.

    A cell costs up to a hundred predictions a variable, so start with a `stride` or an `extent`. Every cell takes the
    same `max_draws` draws, so its values depend on neither. Only the backgrounds are read at once.

    Parameters
    ----------
    method, **options
        An ``xs.SHAP(...)``, or its options as keywords.
    groups, samples, target
        As in ``model.importance``.
    stride
        Explain every `stride`-th row and column, on a grid that is that much coarser.
    extent, tile_size, edge, probe
        As in ``predict``.

    Returns
    -------
    xarray.Dataset
        ``shap`` and its ``shap_se`` on dimension ``variable``, which lead from ``reference`` to ``modelled``, the
        seeds' mean on the modelled scale; ``dominant``, a position along ``variable``; and ``prediction``, the
        map's median in native units.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, model = xs.example_landscape().cube, xs.example_run().finalize(seeds=1)
    >>> dict(cube.dsm.explain(model, stride=10).shap.sizes)
    {'variable': 6, 'y': 8, 'x': 8}
    """
    ensemble, explanation = ensemble_of(model), model._explanation(method, groups, samples, target, options)
    request = Request.of(cube, model_bands(ensemble, "ensemble_median"), extent, tile_size, ensemble, edge)
    return map_shap(request, explanation, whole_number("stride", stride), probe)
