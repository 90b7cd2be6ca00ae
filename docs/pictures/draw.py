"""Draw the manual's pictures, from the example landscape: ``python docs/pictures/draw.py``."""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image

import xsoilcnn as xs
from xsoilcnn.cli import main


def keep(source, name):
    picture = Image.open(source).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
    picture.save(Path(__file__).with_name(f"{name}.png"), optimize=True)


def save(figure, name):
    with tempfile.TemporaryFile() as file:
        figure.savefig(file, format="png", dpi=80)
        keep(file, name)


def side_by_side(left, right):
    figure, axes = plt.subplots(1, 2, figsize=(11, 4.4), layout="constrained")
    left.plot(ax=axes[0])
    right.plot(ax=axes[1])
    return figure


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(["demo", "--quiet", "--out", folder])
        keep(Path(folder, "map.png"), "demo")

    cube, profiles = xs.example_landscape()
    model = cube.dsm.fit(profiles, "soc_stock", transform="log", units="t ha-1")
    save(side_by_side(model, model.check_intervals()), "checks")
    samples = cube.dsm.prepare(profiles, "soc_stock", windows=1)
    plan = xs.KNNDM(cube).plan(samples)
    save(side_by_side(plan, xs.geodist(samples, cube, plan)), "folds")
    zones = xs.soil_zones(cube, variables=["clay", "ndvi", "elevation"], n_components=range(1, 6))
    save(zones.plot(cube.dsm.zones(zones)), "zones")

    results = {method: model.importance(method) for method in ["permutation", "shap", "sage", "ale"]}
    results["context"] = model.importance("context", by="variable")
    results["comparison"] = xs.compare_importance([results["permutation"], results["sage"]])
    for name, result in results.items():
        save(np.ravel(result.plot())[0].figure, f"importance-{name}")
    save(model.importance("context").plot().figure, "importance-rings")
    save(xs.plot_explanation(cube.dsm.explain(model, stride=2)), "importance-map")
