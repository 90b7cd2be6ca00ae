"""Default settings on real surveys: the time to a map, and accuracy beside a random forest."""

import time

import xsoilcnn as xs

from .common import survey


class Defaults:
    params = ["macedonia", "eberg sand", "meuse"]
    param_names = ["survey"]
    timeout = 900

    def setup(self, name):
        self.survey = survey(name)

    def track_fit_and_map(self, name):
        s = self.survey
        start = time.perf_counter()
        s.cube.dsm.predict(s.cube.dsm.fit(s.points, s.target, **s.options)).compute()
        return time.perf_counter() - start

    track_fit_and_map.unit = "seconds"

    def track_r2_over_forest(self, name):
        """1 − SSE/SST, pooled over the forest's own spatial folds, less the forest's."""
        s = self.survey
        model = s.cube.dsm.fit(s.points, s.target, resampling=xs.RegionCV("fold", test_frac=0), seeds=1, **s.options)
        return model.scores.nse[s.target, "cv", s.options.get("transform", "native")] - s.forest_r2

    track_r2_over_forest.unit = "R²"
