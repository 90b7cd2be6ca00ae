"""Depths: the spline's speed, and one network for all depths beside one for each."""

import logging

import numpy as np
import pandas as pd

import xsoilcnn as xs

from .common import cpu_seconds, data_folder, survey

EBERG_LAYERS = {"A": (0, 10), "B": (10, 30), "C": (30, 50), "D": (50, 70), "E": (70, 90)}
COLUMNS = {"profile": "id", "top": "top", "bottom": "bottom", "values": "soc"}


def horizons(profiles):
    rng = np.random.default_rng(0)
    ids = np.repeat(np.arange(profiles), rng.integers(2, 9, profiles))
    thickness = pd.Series(rng.integers(5, 45, len(ids)))
    bottom = thickness.groupby(ids).cumsum()
    soc = 10 + 30 * np.exp(-bottom / 50) * rng.uniform(0.7, 1.3, len(ids))
    return pd.DataFrame({"id": ids.astype(str), "top": bottom - thickness, "bottom": bottom, "soc": soc})


class Spline:
    """Profiles of two to eight horizons, to the six standard depths."""

    params = [20, 2000, 100_000]
    param_names = ["profiles"]
    timeout = 300

    def track_cpu_seconds(self, profiles):
        table = horizons(profiles)
        return cpu_seconds(lambda: xs.harmonize_depths(table, lam=0.1, **COLUMNS))

    track_cpu_seconds.unit = "seconds"

    def track_times_mpspline(self, profiles):
        """mpspline gets its input ready made, and at most 2,000 profiles, since it takes them one by one."""
        from mpspline import mpspline

        logging.disable(logging.WARNING)
        table = horizons(min(profiles, 2000)).rename(columns={"top": "upper", "bottom": "lower"}).assign(hzname="H")
        records = [
            {"cokey": key, "horizons": own.drop(columns="id").to_dict("records")} for key, own in table.groupby("id")
        ]
        assert len(mpspline(records, var_name="soc")) >= len(records)
        theirs = cpu_seconds(lambda: mpspline(records, var_name="soc"), repeats=1) * profiles / len(records)
        return theirs / self.track_cpu_seconds(profiles)

    track_times_mpspline.unit = "times"


class Mapping:
    """Macedonia's organic carbon by the default CNN's ten seeds. Brief training leaves the work of mapping as it is."""

    params = ["default", "ensemble_median"]
    param_names = ["bands"]
    timeout = 600

    def setup_cache(self):
        logging.disable(logging.WARNING)
        folder, cube = data_folder() / "data/macedonia", survey("macedonia").cube.compute()
        columns = COLUMNS | {"profile": "ProfID", "values": "SOC"}
        layers = xs.harmonize_depths(folder / "horizons.csv", limits=(0, None), **columns)
        layers = layers.merge(pd.read_csv(folder / "sites.csv"))
        options = {"crs": 4326, "transform": "log", "target_min": 0, "n_seeds": 1, "fixed": {"max_epochs": 1}}
        return cube, [cube.dsm.fit(own, "SOC", model="cnn", **options) for own in (layers, layers[layers.top == 0])]

    def track_six_depths_over_one(self, cached, bands):
        (cube, models), bands = cached, None if bands == "default" else bands
        six, one = (cpu_seconds(lambda m=model: cube.dsm.predict(m, bands=bands).compute()) for model in models)
        return six / one

    track_six_depths_over_one.unit = "times"


class Accuracy:
    """Ebergötzen's sand in five layers: out-of-fold RMSE of one CNN, over that of a CNN for each, on the same folds."""

    params = [[*EBERG_LAYERS, "mean"]]
    param_names = ["layer"]
    timeout = 900

    def setup_cache(self, column="SNDMHT", seeds=1):
        s = survey("eberg sand")
        cube, points = s.cube.compute(), s.points
        layers = {
            name: points[["ID", "X", "Y", "fold"]].assign(top=top, bottom=bottom, value=points[f"{column}_{name}"])
            for name, (top, bottom) in EBERG_LAYERS.items()
        }

        def rmse(table):
            samples = cube.dsm.prepare(table, "value", windows=(3, 9, 31), profile="ID", **s.options)
            run = samples.dsm.train("cnn", resampling=xs.RegionCV("fold", test_frac=0), tune_length=1, n_seeds=seeds)
            return run.metrics().rmse.to_numpy()

        together = rmse(pd.concat(layers.values(), ignore_index=True))
        apart = np.concatenate([rmse(table) for table in layers.values()])
        table = pd.DataFrame({"together": together, "apart": apart}, list(layers))
        return pd.concat([table, table.mean().to_frame("mean").T])

    def track_rmse_together_over_apart(self, table, layer):
        return table.together[layer] / table.apart[layer]

    track_rmse_together_over_apart.unit = "times"
