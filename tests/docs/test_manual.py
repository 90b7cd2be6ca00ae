import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import xsoilcnn as xs

DOCS = Path(__file__).parents[2] / "docs"


def test_getting_started_runs_as_it_stands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, found = re.findall(r"```python\n(.*?)```", (DOCS / "getting-started.md").read_text("utf-8"), re.DOTALL), {}
    exec("\n".join(blocks), found)
    plt.close("all")
    np.testing.assert_allclose(found["stored"].ensemble_median, xs.open_predictors("maps").ensemble_median, rtol=1e-5)


def test_the_reference_has_every_public_name():
    pages = "\n".join(page.read_text("utf-8") for page in (DOCS / "api").iterdir())
    assert set(xs.__all__) <= set(re.findall(r"^\.\. auto\w+:: (?:[\w.]+\.)?(\w+)", pages, re.MULTILINE))


def test_the_readme_lists_every_page():
    readme = (DOCS.parent / "README.md").read_text("utf-8")
    assert {page.name for page in DOCS.glob("*.md")} - set(re.findall(r"docs/([\w-]+\.md)", readme)) == {"index.md"}
