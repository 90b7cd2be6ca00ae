"""Models whose importances are known."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
from sklearn.linear_model import LinearRegression

import xsoilcnn as xs
from tests.helpers import (
    NORTH,
    UTM,
    WEST,
    fitted_model,
    make_cube,
    make_points,
    quick_fit,
    with_holes,
    with_random_weights,
)
from xsoilcnn.learners.protocol import Engine, Member

SLOPES = {"a": 3.0, "b": -1.0, "c": 0.5, "noise": 0.0}
CLASS_EFFECTS = {"chalk": 0.0, "granite": 2.0, "loess": -1.0}


def linear_table(n=600, noise=0.0, seed=0):
    """Return a table whose target is the sum of `true_effects`, plus noise."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(n, 4)) * [1, 2, 1, 1] + [0, 10, -5, 0], columns=list(SLOPES))
    table["rock"] = rng.choice(list(CLASS_EFFECTS), n, p=[0.5, 0.3, 0.2])
    table["soc"] = true_effects(table).sum(axis=1) + rng.normal(0, noise, n)
    return table.assign(x=WEST + rng.uniform(0, 1e4, n), y=NORTH + rng.uniform(0, 1e4, n))


def true_effects(table):
    """Return each predictor's term of the linear formula."""
    return (table[list(SLOPES)] * SLOPES).assign(rock=table.rock.map(CLASS_EFFECTS))


def fit_table(table, predictors=(*SLOPES, "rock"), model=None, test_frac=0.4, target="soc", **options):
    categorical = ["rock"] if "rock" in predictors else []
    samples = xs.from_table(table, target, predictors, crs=UTM, categorical=categorical)
    design = xs.RandomCV(k=2, test_frac=test_frac)
    run = samples.dsm.train(model or LinearRegression(), resampling=design, n_seeds=1)
    return run.finalize(**{"seeds": 2} | options)


@cache
def linear():
    """Return a table, and the model that is its formula."""
    table = linear_table()
    return table, fit_table(table)


@cache
def coastal_network(n_points=150):
    """Return a cube with gaps, its samples, and two seeds of a two-branch CNN in which every weight matters."""
    cube = with_holes(make_cube(), 3)
    points = make_points(make_cube(), n_points)
    config = xs.CNN(windows=(3, 7), conv_channels=(6, 4), embedding_dim=8, max_epochs=1)
    model = quick_fit(cube, points, model=config, transform="log1p", seeds=2)
    return cube, model._samples, xs.Model(fitted_model(with_random_weights(model)))


@dataclass(frozen=True)
class Formula(xs.Learner):
    """A family that offers nothing but the protocol: an interaction, a ring's mean, and a trend with the place."""

    family = "formula"
    used_windows = (1, 5)
    is_random = False

    def adapted(self, windows):
        return self

    def fit(self, patches, targets, groups, seed):
        return Member(seed, {})

    def engine(self, members, n_channels, n_targets):
        return FormulaEngine()


def formula(cells, coordinates):
    """Predict from the encoded elevation and ndvi, the first class of geology, and the place."""
    elevation, ndvi, rock = cells[:, 2, 2, :3].T
    return 20 + elevation * ndvi * (1 + rock) + cells[:, 0, :, 1].mean(axis=1) + trend(coordinates)


def trend(coordinates):
    return (coordinates[:, 0] - WEST) / 1000 + (NORTH - coordinates[:, 1]) / 3000


class FormulaEngine(Engine):
    def predict_patches(self, patches):
        return formula(patches.take(slice(None), 5), patches.coordinates)[None, :, None]

    def predict_tile(self, tile):
        rows, columns = np.nonzero(tile.valid)
        cells = np.stack([tile.channels[r : r + 5, c : c + 5] for r, c in zip(rows, columns, strict=True)])
        coordinates = np.column_stack(tile.transform * (columns + 0.5, rows + 0.5))
        return formula(cells, coordinates)[None, :, None]


@cache
def formula_model():
    cube = make_cube()
    return cube, quick_fit(cube, make_points(cube), model=Formula(), resampling=xs.RandomCV(k=2, test_frac=0.25))


def encoded(model, labels, samples=None):
    """Return the encoded patches, of shape (n_samples, y, x, n_channels), and the coordinates of these samples."""
    if samples is None:
        samples = model._samples
    chosen = samples.sel(sample=list(labels))
    cells = fitted_model(model).final.encoding.encode(chosen.patches.values)
    return cells, np.column_stack([chosen.x, chosen.y])
