"""CV+, the area of applicability and the forest, in CPU seconds."""

import time

import numpy as np
from sklearn.ensemble import RandomForestRegressor

import xsoilcnn as xs

from .common import cpu_seconds, survey


class CVPlus:
    """Both bounds of a million cells, against 25,000 residuals."""

    params = [5, 10]
    param_names = ["folds"]
    timer = time.process_time

    def setup(self, k):
        rng = np.random.default_rng(0)
        predicted, di = rng.lognormal(3, 0.5, 25_000), rng.random(25_000)
        observed = predicted * np.exp(0.4 * rng.standard_t(5, 25_000))
        conformal = xs.Conformal("level_di", transform="log").fit(
            observed, predicted, di=di, folds=np.arange(25_000) % k
        )
        self.interval = conformal.calibrate(0.9)
        self.median, self.di = rng.lognormal(3, 0.5, 10**6), rng.random(10**6)
        self.by_fold = self.median * rng.lognormal(0, 0.15, (k, 10**6))
        self.interval.bounds(self.median[:9], self.di[:9], self.by_fold[:, :9])

    def time_bounds(self, k):
        self.interval.bounds(self.median, self.di, self.by_fold)


class LocalPointDensity:
    """Macedonia's 3,886 points and eight layers, as CAST was timed: 3 s for 1,000 cells."""

    LAYERS = ["DEMENV5", "SLPMRG5", "TWIMRG5", "VDPMRG5", "PRSCHE3", "B04CHE3", "TMDMOD3", "B14CHE3"]

    def setup(self):
        s = survey("macedonia")
        self.cube = s.cube[self.LAYERS].load()
        table = self.cube.dsm.prepare(s.points, s.target, windows=1, **s.options).patches.squeeze().to_pandas()
        self.fitted = xs.Applicability().fit(table, np.arange(len(table)) % 5)

    def track_cells_per_cpu_second(self):
        return self.cube.DEMENV5.size / cpu_seconds(lambda: self.cube.dsm.aoa(self.fitted, lpd=True).compute())

    track_cells_per_cpu_second.unit = "cells/s"


class Forest:
    """100 trees on Macedonia's centres and 3, 9 and 15-cell means, beside scikit-learn's through the same calls."""

    timeout = 600
    unit = "times scikit-learn"

    def setup(self):
        s = survey("macedonia")
        self.cube = s.cube.load()
        self.samples = self.cube.dsm.prepare(s.points, s.target, windows=(3, 9, 15), **s.options).load()
        self.models = xs.RandomForest(100), RandomForestRegressor(100, max_features=1 / 3, min_samples_leaf=5)

    def _train(self, model):
        return self.samples.dsm.train(model, resampling=xs.SpatialCV(k=3), n_seeds=1)

    def track_training_speedup(self):
        ours, theirs = (cpu_seconds(lambda model=model: self._train(model), 1) for model in self.models)
        return theirs / ours
