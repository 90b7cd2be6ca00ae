"""Digital soil mapping, native to xarray and Dask. Importing it registers ``Dataset.dsm``."""

from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from xsoilcnn import soilgrids
from xsoilcnn.accessor import DSMAccessor
from xsoilcnn.cube.opening import open_predictors
from xsoilcnn.evaluation import metrics
from xsoilcnn.evaluation.blocks import equal_area_blocks
from xsoilcnn.evaluation.bootstrap import block_bootstrap, block_bootstrap_by_size
from xsoilcnn.evaluation.correlogram import correlogram
from xsoilcnn.example import example_landscape, example_run
from xsoilcnn.explain.ale import ALE
from xsoilcnn.explain.comparison import compare_importance
from xsoilcnn.explain.context import Context, Occlusion
from xsoilcnn.explain.map_plot import plot_explanation
from xsoilcnn.explain.permutation import Permutation
from xsoilcnn.explain.refit import Refit
from xsoilcnn.explain.results import Importance
from xsoilcnn.explain.sage import SAGE
from xsoilcnn.explain.shap import SHAP
from xsoilcnn.features import FeatureSelection
from xsoilcnn.folds.base import Design
from xsoilcnn.folds.designs import HoldoutCV, RandomCV, RegionCV, SpatialCV
from xsoilcnn.folds.geodist import geodist
from xsoilcnn.folds.nearest import KNNDM, NNDM
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.folds.spacetime import SpaceTimeCV
from xsoilcnn.learners.cnn.config import CNN
from xsoilcnn.learners.families import list_models, register_model
from xsoilcnn.learners.protocol import Learner
from xsoilcnn.learners.stack.config import Stack
from xsoilcnn.learners.tabular.forest import ContextForest, RandomForest
from xsoilcnn.learners.tabular.mlp import MLP
from xsoilcnn.learners.tabular.regressor import Regressor
from xsoilcnn.maps import open_map
from xsoilcnn.model import Model, load_model
from xsoilcnn.run import Run
from xsoilcnn.samples.horizons import harmonize_depths, profile_stocks
from xsoilcnn.samples.keeping import open_samples
from xsoilcnn.samples.stocks import carbon_stock
from xsoilcnn.samples.subsample import Subsample
from xsoilcnn.samples.table import from_table
from xsoilcnn.uncertainty.applicability import Applicability
from xsoilcnn.uncertainty.conformal import Conformal
from xsoilcnn.uncertainty.coverage import coverage
from xsoilcnn.uncertainty.error_profile import ErrorProfile
from xsoilcnn.uncertainty.smearing import Smearing
from xsoilcnn.zones.result import SoilZones
from xsoilcnn.zoning import load_zones, soil_zones

if TYPE_CHECKING:
    from xsoilcnn.zones.estimator import MixtureSearch

__version__ = version("xsoilcnn")

__all__ = [
    "ALE",
    "CNN",
    "KNNDM",
    "MLP",
    "NNDM",
    "SAGE",
    "SHAP",
    "Applicability",
    "Conformal",
    "Context",
    "ContextForest",
    "DSMAccessor",
    "Design",
    "ErrorProfile",
    "FeatureSelection",
    "FoldPlan",
    "HoldoutCV",
    "Importance",
    "Learner",
    "MixtureSearch",
    "Model",
    "Occlusion",
    "Permutation",
    "RandomCV",
    "RandomForest",
    "Refit",
    "RegionCV",
    "Regressor",
    "Run",
    "Smearing",
    "SoilZones",
    "SpaceTimeCV",
    "SpatialCV",
    "Stack",
    "Subsample",
    "block_bootstrap",
    "block_bootstrap_by_size",
    "carbon_stock",
    "compare_importance",
    "correlogram",
    "coverage",
    "equal_area_blocks",
    "example_landscape",
    "example_run",
    "from_table",
    "geodist",
    "harmonize_depths",
    "list_models",
    "load_model",
    "load_zones",
    "metrics",
    "open_map",
    "open_predictors",
    "open_samples",
    "plot_explanation",
    "profile_stocks",
    "register_model",
    "soil_zones",
    "soilgrids",
]


def __getattr__(name: str) -> Any:
    # Its base class would make every import wait for scikit-learn.
    if name == "MixtureSearch":
        from xsoilcnn.zones.estimator import MixtureSearch

        return MixtureSearch
    raise AttributeError(f"module 'xsoilcnn' has no attribute {name!r}")
