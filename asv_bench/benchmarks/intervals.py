"""Intervals and totals on spatial hold-outs of real surveys, beside a quantile regression forest.

`python -m benchmarks.intervals` prints the whole table, and `python -m benchmarks.intervals designs` the
comparison of fold designs.
"""

import logging
import sys

import numpy as np
import pandas as pd

import xsoilcnn as xs

from .common import data_folder, survey

SURVEYS = ["macedonia", "eberg sand", "eberg clay"]


def quantile_forest(train, test, target, log):
    """As SoilGrids: quantiles of a forest on the cell under each point."""
    from quantile_forest import RandomForestQuantileRegressor

    both = pd.concat([part.patches.sel(patch_y=0, patch_x=0).to_pandas() for part in (train, test)])
    table = pd.get_dummies(both, columns=list(both.columns[train.predictor_type == "categorical"])).to_numpy(float)
    known, new = np.split(table, [train.sizes["sample"]])
    forest = RandomForestQuantileRegressor(
        200, min_samples_leaf=5, max_features=1 / 3, max_samples_leaf=None, random_state=0
    )
    forest.fit(known, np.log(train[target]) if log else train[target])
    lower, median, upper = (np.exp if log else np.asarray)(forest.predict(new, [0.05, 0.5, 0.95])).T
    return pd.DataFrame({"predicted": median, "lower": lower, "upper": upper})


def hold_outs(name, repeats=1, with_peer=True, design=None, **options):
    """Every point, held out once per repeat with a fifth of the blocks, and predicted by `fit` on the rest."""
    s, parts = survey(name), []
    cube = s.cube.load()
    samples = cube.dsm.prepare(s.points, s.target, windows=(3, 9, 31), **s.options).load()
    options |= {"resampling": design(cube)} if design else {}
    for repeat in range(repeats):
        for train, test in xs.SpatialCV(s.block_size, test_frac=0, random_state=repeat).plan(samples).split():
            train, test = samples.isel(sample=train), samples.isel(sample=test)
            model = cube.dsm.fit(s.points.loc[train["sample"]], s.target, **s.options, **options)
            bands, known = model.predict(test), model.predictions
            median = bands.ensemble_median.values
            constant = xs.Conformal(clamp=(0, np.inf)).fit(known.observed, known.predicted).calibrate(0.9)
            bounds = {
                "default": (bands.pi90_lower.values, bands.pi90_upper.values),
                "constant, native units": constant.bounds(median),
            }
            own = {
                kind: pd.DataFrame({"predicted": median, "lower": b[0], "upper": b[1]}) for kind, b in bounds.items()
            }
            own["default"]["mean"] = bands.get("smeared_mean", bands.ensemble_median).values
            if with_peer:
                own["quantile forest"] = quantile_forest(train, test, s.target, "transform" in s.options)
            parts += [rows.assign(interval=kind, observed=test[s.target].values) for kind, rows in own.items()]
    return pd.concat(parts).groupby("interval", sort=False).apply(measure)


def measure(rows):
    bounds = rows.observed, rows.lower, rows.upper
    overall = xs.coverage(*bounds).iloc[0][["coverage", "mean_width", "interval_score"]]
    overall["worst_fifth"] = xs.coverage(
        *bounds, groups=pd.qcut(rows.predicted, 5, False, duplicates="drop")
    ).coverage.min()
    overall["total_bias_pct"] = 100 * (rows["mean"].sum(min_count=1) / rows.observed.sum() - 1)
    return overall


def table():
    """With fewer seeds than `fit`'s default, so that fifteen fits take minutes."""
    return pd.concat({name: hold_outs(name, n_seeds=2, seeds=4) for name in SURVEYS})


def designs():
    """With a quick forest, so that three repeats are affordable."""
    quick = {"model": xs.RandomForest(50), "n_seeds": 1, "seeds": 1, "repeats": 3, "with_peer": False}
    kinds = {"blocks": lambda cube: xs.SpatialCV(test_frac=0), "kNNDM": lambda cube: xs.KNNDM(cube, test_frac=0)}
    lines = {
        (name, kind): hold_outs(name, design=make, **quick).loc["default"]
        for name in SURVEYS
        for kind, make in kinds.items()
    }
    return pd.DataFrame(lines).T


class HoldOuts:
    params = [
        SURVEYS,
        ["default", "constant, native units", "quantile forest"],
        ["coverage", "worst_fifth", "interval_score"],
    ]
    param_names = ["survey", "interval", "measure"]
    timeout = 3600

    def setup_cache(self):
        data_folder()
        return table()

    def track(self, results, name, interval, column):
        return results.loc[(name, interval), column]


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print((designs() if "designs" in sys.argv else table()).round(3).to_string())
