"""Digital soil mapping, native to xarray and Dask. Importing it registers ``Dataset.dsm``."""

from importlib.metadata import version

from xsoilcnn.accessor import DSMAccessor
from xsoilcnn.cube.sources import open_predictors
from xsoilcnn.evaluation import metrics
from xsoilcnn.example import example_landscape, example_run
from xsoilcnn.folds.designs import RandomCV, RegionCV, SpatialCV
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.learners.cnn.config import CNN
from xsoilcnn.model import Model, load_model
from xsoilcnn.run import Run
from xsoilcnn.samples.subsample import Subsample
from xsoilcnn.samples.table import from_table

__version__ = version("xsoilcnn")

__all__ = [
    "CNN",
    "DSMAccessor",
    "FoldPlan",
    "Model",
    "RandomCV",
    "RegionCV",
    "Run",
    "SpatialCV",
    "Subsample",
    "example_landscape",
    "example_run",
    "from_table",
    "load_model",
    "metrics",
    "open_predictors",
]
