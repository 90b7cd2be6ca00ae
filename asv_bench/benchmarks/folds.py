"""Fold designs on large surveys, in CPU seconds."""

import time

import numpy as np
import pandas as pd

import xsoilcnn as xs

from .common import data_folder


def samples_at(x, y, crs):
    return xs.from_table(pd.DataFrame({"x": x, "y": y, "soc": 1.0, "a": 0.0}), "soc", ["a"], crs=crs)


def surveys(n):
    """Longitudes and latitudes of a continent's profiles, in 600 surveys of very unequal size."""
    rng = np.random.default_rng(0)
    centres = rng.uniform((-80, -50), (-35, 10), (600, 2))
    return samples_at(*(centres[rng.zipf(1.2, n) % 600] + rng.normal(0, 0.35, (n, 2))).T, "EPSG:4326")


class Planning:
    """Subclasses give `self.design` and `self.samples`."""

    timer = time.process_time
    timeout = 600
    number, repeat, warmup_time = 1, 3, 0

    def time_plan(self):
        self.design.plan(self.samples)

    def peakmem_plan(self):
        self.design.plan(self.samples)


class KNNDMEberg(Planning):
    """2,778 augerings. CAST takes 20.4 s on the same input."""

    def setup(self):
        train, domain = (
            pd.read_csv(data_folder() / f"reference/inputs/eberg_{name}.csv") for name in ("train", "predpoints")
        )
        self.samples, self.design = samples_at(train.x, train.y, "EPSG:31467"), xs.KNNDM(domain, k=5, test_frac=0)
        self.design.plan(self.samples.isel(sample=slice(50)))


class KNNDMContinent(Planning):
    """25,000 profiles, with the default test set."""

    def setup(self):
        domain = np.random.default_rng(1).uniform((-80, -50), (-35, 10), (1000, 2))
        self.samples, self.design = surveys(25_000), xs.KNNDM(domain, k=10)


class BufferedBlocks(Planning):
    """250,000 profiles, with automatic blocks and a test set."""

    def setup(self):
        self.samples, self.design = surveys(250_000), xs.SpatialCV(buffer=0.034)


del Planning
