"""Tables and cubes with known zones."""

import numpy as np
import pandas as pd

from tests.helpers import on_grid

# In SoilGrids' stored units. The zones rise in carbon and fall in pH.
SOILS = pd.DataFrame(
    {
        "clay": [150, 550, 300],
        "sand": [700, 200, 300],
        "silt": [150, 250, 400],
        "soc": [100, 250, 500],
        "phh2o": [75, 62, 48],
    }
)
QUICK = {"n_components": range(1, 5), "families": ["EEI", "VVI", "EEE"]}


def stored_values(truth, seed=0, depths=("0_5cm",)):
    """Wide columns for the zones in `truth`, which count from 1."""
    rng = np.random.default_rng(seed)
    return {
        f"{name}|{depth}": np.rint(means.to_numpy()[truth - 1] * rng.lognormal(0, 0.04, truth.shape))
        for depth in depths
        for name, means in SOILS.items()
    }


def wide_table(n=150, seed=0, **options):
    """A table in stored units, and each row's zone by carbon."""
    rng = np.random.default_rng(seed)
    truth = rng.integers(1, 4, n)
    sites = {"env": [f"site{i}" for i in range(n)], "lon": truth + rng.random(n), "lat": 40 + rng.random(n)}
    return pd.DataFrame(sites | stored_values(truth, seed, **options), rng.permutation(n) + 1000), truth


def converted(table):
    """The table in conventional units."""
    return table.assign(**{name: table[name] / 10 for name in table if "|" in name})


def soil_cube(rows=30, columns=40, seed=1):
    """A cube in stored units, and each cell's zone by carbon."""
    row, column = np.indices((rows, columns))
    truth = (row // 7 + column // 11) % 3 + 1
    return on_grid({name: values.astype("float32") for name, values in stored_values(truth, seed).items()}), truth
