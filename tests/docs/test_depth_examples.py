import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import rasterio
from sklearn.linear_model import Ridge

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(shared, tmp_path, monkeypatch):
    """Run an example in an empty folder, with a quick model in place of its network."""

    def example(name, survey):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", [name, shared / "data" / survey, Ridge(100)])
        return runpy.run_path(str(EXAMPLES / name))

    return example


def test_from_macedonias_horizons_to_cogs_and_a_table(run):
    run("national_report.py", "macedonia")
    assert len(list(Path("macedonia").glob("*_*-*cm_smeared_mean.tif"))) == 4 * 6
    whole = 0
    for part in ["sand", "silt", "clay"]:
        with rasterio.open(f"macedonia/{part}_30-60cm_smeared_mean.tif") as raster:
            whole = whole + raster.read(1, masked=True)
    np.testing.assert_allclose(whole.compressed(), 100, rtol=1e-5)
    table = pd.read_csv("macedonia/regions.csv")
    assert ((table.lower < table.total) & (table.total < table.upper)).sum() == 2 * 4 * 6
    assert table.query("target == 'soc' and region == 'Pelagonia'")["mean"][:5].is_monotonic_decreasing


def test_ebergoetzens_texture(run):
    variables = run("texture.py", "eberg")
    plt.close("all")
    texture = variables["texture"]
    assert texture.sizes == {"target": 3, "depth": 5, "y": 100, "x": 100}
    assert variables["model"].scores.xs("native", level="scale").ccc.min() > 0.45
    for (target, depth), ax in np.ndenumerate(variables["panels"].axs):
        drawn = ax.images[0].get_array().filled(np.nan)
        np.testing.assert_array_equal(drawn, texture.isel(target=target, depth=depth))
    assert plt.imread("texture.png").ndim == 3
