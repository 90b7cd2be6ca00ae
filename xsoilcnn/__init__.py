"""Digital soil mapping, native to xarray and Dask. Importing it registers ``Dataset.dsm``."""

from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from xsoilcnn import soilgrids
from xsoilcnn._core.warnings import XsoilcnnWarning
from xsoilcnn._documented_paths import register_documented_paths
from xsoilcnn.api.accessor import DSMAccessor
from xsoilcnn.api.example import example_landscape, example_run
from xsoilcnn.api.feature_selection import FeatureSelection
from xsoilcnn.api.maps import open_map
from xsoilcnn.api.model import Model, load_model
from xsoilcnn.api.run import Run
from xsoilcnn.api.zoning import load_zones, soil_zones
from xsoilcnn.applicability.error_profile import ErrorProfile
from xsoilcnn.applicability.estimator import Applicability
from xsoilcnn.cube.derived import DerivedLayer, Slope, WindowMean
from xsoilcnn.cube.opening import open_predictors
from xsoilcnn.ensemble.verification import IntervalCheck
from xsoilcnn.evaluation import metrics
from xsoilcnn.evaluation.blocks import equal_area_blocks
from xsoilcnn.evaluation.bootstrap import BlockSweep, block_bootstrap, block_bootstrap_by_size
from xsoilcnn.evaluation.correlogram import Correlogram, correlogram
from xsoilcnn.explain.ale import ALE, AleImportance
from xsoilcnn.explain.comparison import ImportanceComparison, compare_importance
from xsoilcnn.explain.context import Context, ContextImportance, Occlusion
from xsoilcnn.explain.map_plot import plot_explanation
from xsoilcnn.explain.permutation import Permutation
from xsoilcnn.explain.refit import Refit
from xsoilcnn.explain.results import Importance
from xsoilcnn.explain.runner import Method
from xsoilcnn.explain.sage import SAGE
from xsoilcnn.explain.scoring import Scored
from xsoilcnn.explain.shap import SHAP, ShapImportance
from xsoilcnn.folds.base import Design
from xsoilcnn.folds.designs import HoldoutCV, RandomCV, RegionCV, SpatialCV
from xsoilcnn.folds.geodist import Distances, geodist
from xsoilcnn.folds.matched import MatchedCV
from xsoilcnn.folds.nearest import KNNDM, NNDM
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.folds.spacetime import SpaceTimeCV
from xsoilcnn.learners.cnn import CNN
from xsoilcnn.learners.forest import ContextForest, RandomForest
from xsoilcnn.learners.inputs import Patches, Tile
from xsoilcnn.learners.inspector import Inspector
from xsoilcnn.learners.kernel_ridge import KernelRidge
from xsoilcnn.learners.mlp import MLP
from xsoilcnn.learners.neural import NeuralLearner
from xsoilcnn.learners.protocol import Engine, Learner, Member
from xsoilcnn.learners.registry import list_models, register_model
from xsoilcnn.learners.regressor import Regressor
from xsoilcnn.learners.stack import Stack
from xsoilcnn.learners.tabular import TabularLearner
from xsoilcnn.mapping.estimate import Estimate
from xsoilcnn.mapping.validation import Validation
from xsoilcnn.samples.patch_cache import open_samples
from xsoilcnn.samples.recipe import Recipe
from xsoilcnn.samples.screening import Subsample
from xsoilcnn.samples.table import from_table
from xsoilcnn.soil.horizons import harmonize_depths, profile_stocks
from xsoilcnn.soil.stocks import carbon_stock
from xsoilcnn.training.choice import Choice
from xsoilcnn.training.optimism import Optimism
from xsoilcnn.uncertainty.conformal import Conformal, Interval
from xsoilcnn.uncertainty.coverage import coverage
from xsoilcnn.uncertainty.smearing import Smearing
from xsoilcnn.uncertainty.variogram import Variogram
from xsoilcnn.zones.result import SoilZones

if TYPE_CHECKING:
    from xsoilcnn.mixtures.estimator import MixtureSearch

__version__ = version("xsoilcnn")

register_documented_paths()

__all__ = [
    "ALE",
    "CNN",
    "KNNDM",
    "MLP",
    "NNDM",
    "SAGE",
    "SHAP",
    "AleImportance",
    "Applicability",
    "BlockSweep",
    "Choice",
    "Conformal",
    "Context",
    "ContextForest",
    "ContextImportance",
    "Correlogram",
    "DSMAccessor",
    "DerivedLayer",
    "Design",
    "Distances",
    "Engine",
    "ErrorProfile",
    "Estimate",
    "FeatureSelection",
    "FoldPlan",
    "HoldoutCV",
    "Importance",
    "ImportanceComparison",
    "Inspector",
    "Interval",
    "IntervalCheck",
    "KernelRidge",
    "Learner",
    "MatchedCV",
    "Member",
    "Method",
    "MixtureSearch",
    "Model",
    "NeuralLearner",
    "Occlusion",
    "Optimism",
    "Patches",
    "Permutation",
    "RandomCV",
    "RandomForest",
    "Recipe",
    "Refit",
    "RegionCV",
    "Regressor",
    "Run",
    "Scored",
    "ShapImportance",
    "Slope",
    "Smearing",
    "SoilZones",
    "SpaceTimeCV",
    "SpatialCV",
    "Stack",
    "Subsample",
    "TabularLearner",
    "Tile",
    "Validation",
    "Variogram",
    "WindowMean",
    "XsoilcnnWarning",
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
        from xsoilcnn.mixtures.estimator import MixtureSearch

        return MixtureSearch
    raise AttributeError(f"module 'xsoilcnn' has no attribute {name!r}")
