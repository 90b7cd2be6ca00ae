"""The paths and names that the manual shows exist."""

import pkgutil
import re
from pathlib import Path

import pytest

import xsoilcnn as xs

ROOT = Path(__file__).parents[2]
# As the API reference of the first version spelled them.
RELEASED_PATHS = """
    evaluation.bootstrap.BlockSweep evaluation.correlogram.Correlogram explain.ale.AleImportance
    explain.comparison.ImportanceComparison explain.context_result.ContextImportance explain.inquiry.Method
    explain.scoring.Scored explain.shap.ShapImportance folds.geodist.Distances learners.neural.settings.NeuralLearner
    learners.protocol.Engine learners.protocol.Member learners.protocol.Patches learners.protocol.Tile
    learners.tabular.features.TabularLearner mapping.estimate.Estimate samples.recipe.Recipe training.choice.Choice
    training.optimism.Optimism training.verification.IntervalCheck uncertainty.conformal.Interval
    uncertainty.variogram.Variogram
"""


@pytest.mark.parametrize("path", RELEASED_PATHS.split())
def test_a_released_path_leads_to_the_exported_class(path):
    module, _, name = path.rpartition(".")
    assert pkgutil.resolve_name(f"xsoilcnn.{module}:{name}") is getattr(xs, name)


def test_the_architecture_page_names_files_that_exist():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", page)
    assert len(paths) > 20
    assert [path for path in paths if not (ROOT / "xsoilcnn" / path).exists()] == []
