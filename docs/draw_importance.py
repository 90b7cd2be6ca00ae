"""Draw the pictures of importance.md, from the example landscape: ``python docs/draw_importance.py``."""

from pathlib import Path

import numpy as np
from PIL import Image

import xsoilcnn as xs


def save(figure, name):
    path = Path(__file__).with_name(f"importance-{name}.png")
    figure.savefig(path, dpi=80)
    Image.open(path).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


if __name__ == "__main__":
    cube, profiles = xs.example_landscape()
    model = cube.dsm.fit(profiles, "soc_stock", transform="log", units="t ha-1", seeds=3)
    results = {method: model.importance(method) for method in ["permutation", "shap", "sage", "ale"]}
    results["context"] = model.importance("context", by="variable")
    results["comparison"] = xs.compare_importance([results["permutation"], results["sage"]])
    for name, result in results.items():
        save(np.ravel(result.plot())[0].figure, name)
    save(model.importance("context").plot().figure, "rings")
    save(xs.plot_explanation(cube.dsm.explain(model, stride=2)), "map")
