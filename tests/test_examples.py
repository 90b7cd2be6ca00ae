import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_cook_farm_example_shows_what_the_cast_tutorial_does(shared, tmp_path):
    command = [sys.executable, ROOT / "examples/cookfarm.py", shared / "data/cookfarm"]
    output = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, encoding="utf-8").stdout
    random, new_places, selected = map(float, re.findall(r"R² (\S+)", output))
    assert random > 0.85
    assert new_places < random - 0.4
    assert selected > new_places + 0.05
    assert (tmp_path / "cookfarm.png").stat().st_size > 10_000
