"""The default model beside a random forest, on outer folds that `fit` never sees.

``python -m benchmarks.accuracy [defaults | unseen | ablations]`` prints the tables.
"""

import sys
import time
from dataclasses import replace

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestRegressor

import xsoilcnn as xs

from .common import survey

SURVEYS = ["eberg sand", "eberg clay", "macedonia", "meuse"]
# Targets that played no part in choosing the defaults.
UNSEEN = {
    "eberg sand": ["SLTMHT_A", "SNDMHT_C", "CLYMHT_D"],
    "meuse": ["lead", "copper", "cadmium", "om"],
    "macedonia": ["CRFVOL"],
}
ABLATIONS = {
    "default": {},
    "no direct path": {"context": False},
    "one ramp": {"context_bins": 1},
    "no dropout on the path": {"context_dropout": 0},
    "free kernels": {"zero_sum_kernels": False},
    "early stopping": {"cycle_epochs": None},
}
OUTER = xs.RegionCV("fold", test_frac=0)


def rmse(s, observed, predicted):
    scale = np.log if s.options.get("transform") else np.asarray
    return float(np.sqrt(np.mean((scale(observed) - scale(predicted)) ** 2)))


def held_out(name):
    """Each outer fold's rows with their bands, from `fit` on the others.

    One seed per inner fold saves time. It leaves the final ensemble as it is, and widens its intervals a little.
    """
    s, parts = survey(name), []
    for fold in range(1, 6):
        model = s.cube.dsm.fit(s.points[s.points.fold != fold], s.target, n_seeds=1, cv_plus=False, **s.options)
        samples = s.cube.dsm.prepare(s.points[s.points.fold == fold], s.target, windows=model.windows, **s.options)
        parts.append(model.predict(samples).assign(observed=samples[s.target]).to_dataframe())
    rows = pd.concat(parts)
    covered = rows.observed.between(rows.pi90_lower, rows.pi90_upper).mean()
    return {"ratio": rmse(s, rows.observed, rows.ensemble_median) / s.forest_rmse, "coverage": covered}


def cross_validated(s, model, windows=(3, 9, 31), n_seeds=3):
    samples = s.cube.dsm.prepare(s.points, s.target, windows=windows, **s.options)
    rows = samples.dsm.train(model, resampling=OUTER, tune_length=1, n_seeds=n_seeds).predictions
    return rmse(s, rows.observed, rows.predicted)


def unseen(name, target):
    """Three seeds of the stack and of the CNN, over the reference's forest on the same folds."""
    s = survey(name)
    s = replace(s, target=target, options=s.options | {"transform": "log" if name == "meuse" else None})
    forest = cross_validated(s, RandomForestRegressor(200, min_samples_leaf=5, max_features=1 / 3), 1, 1)
    return {model: cross_validated(s, model) / forest for model in ["auto", "cnn"]}


class Defaults:
    params = SURVEYS
    param_names = ["survey"]
    timeout = 3600

    def track_rmse_ratio(self, name):
        return held_out(name)["ratio"]

    def track_cnn_rmse_ratio(self, name):
        s = survey(name)
        return cross_validated(s, "cnn", n_seeds=10) / s.forest_rmse

    def track_seconds_to_fit_and_map(self, name):
        s, start = survey(name), time.perf_counter()
        model = s.cube.dsm.fit(s.points, s.target, **s.options)
        fitted = time.perf_counter()
        s.cube.dsm.predict(model).compute()
        print(f"{name}: fit {fitted - start:.0f} s, map {time.perf_counter() - fitted:.1f} s")
        return time.perf_counter() - start


if __name__ == "__main__":
    if "defaults" in sys.argv:
        for name in SURVEYS:
            print(name, held_out(name), "cnn", Defaults().track_cnn_rmse_ratio(name), flush=True)
    if "unseen" in sys.argv:
        for name, target in [(name, target) for name, targets in UNSEEN.items() for target in targets]:
            print(name.split()[0], target, unseen(name, target), flush=True)
    if "ablations" in sys.argv:
        for label, changes in ABLATIONS.items():
            config = xs.CNN.with_context().changed({"windows": (7,)} | changes)
            ratios = [cross_validated(s, config, n_seeds=2) / s.forest_rmse for s in map(survey, SURVEYS)]
            print(label, np.round(ratios, 3), f"{np.exp(np.log(ratios).mean()):.3f}", flush=True)
