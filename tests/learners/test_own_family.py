"""A family of one's own needs one file, and only the names that ``xsoilcnn`` exports."""

import doctest
from dataclasses import dataclass

import numpy as np
import pytest

import xsoilcnn as xs
from tests.helpers import assert_map_equals_patches, assert_same_map, quick_fit, with_holes

pytestmark = pytest.mark.usefixtures("only_built_in_models")


def describe(cells):
    """Return the highest value of each channel in (..., 3, 3, n_channels) cells, their centre, and a constant."""
    centre = cells[..., 1, 1, :]
    return np.concatenate([cells.max(axis=(-3, -2)), centre, np.ones_like(centre[..., :1])], axis=-1)


class PeakEngine(xs.Engine):
    def __init__(self, members):
        self.slopes = np.stack([member.arrays["slopes"] for member in members])

    def predict_patches(self, patches):
        return describe(patches.take(slice(None), 3)) @ self.slopes

    def predict_tile(self, tile):
        windows = np.lib.stride_tricks.sliding_window_view(tile.channels, (3, 3), axis=(0, 1))
        rows, columns = np.nonzero(tile.valid)
        cells = np.moveaxis(windows[rows + tile.halo - 1, columns + tile.halo - 1], 1, -1)
        return describe(cells) @ self.slopes


@dataclass(frozen=True)
class Peak(xs.Learner):
    """Ridge regression on a bootstrap sample, with features that no table of means holds."""

    family = "peak"
    used_windows = (3,)

    penalty: float = 1.0

    def fit(self, patches, targets, groups, seed):
        rows = np.random.default_rng(seed).integers(len(targets), size=len(targets))
        table = describe(patches.take(rows, 3))
        slopes = np.linalg.solve(table.T @ table + self.penalty * np.eye(table.shape[1]), table.T @ targets[rows])
        return xs.Member(seed, {"slopes": slopes})

    def engine(self, members, n_channels, n_targets):
        return PeakEngine(members)


def family_from_docstring(base, name):
    """Run the example in the docstring of `base` up to its first use of the family, and return that family."""
    namespace = {"__name__": __name__}
    for example in doctest.DocTestParser().get_examples(base.__doc__):
        exec(example.source, namespace)
        if name in namespace:
            return namespace[name]
    raise AssertionError(f"The example defines no {name}.")


FAMILIES = [Peak, family_from_docstring(xs.Learner, "Line"), family_from_docstring(xs.TabularLearner, "Neighbours")]


@pytest.mark.parametrize("in_stack", [False, True], ids=["alone", "in a stack"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_new_family_fits_maps_saves_loads_and_is_explained(tmp_path, cube, points, family, in_stack):
    config = xs.Stack(members={"new": family(), "forest": xs.ContextForest(5)}) if in_stack else family()
    model = quick_fit(cube, points, model=config, windows=(3, 7), transform="log", seeds=2)
    assert model.scores.nse["soc", "cv", "log"] > 0.3
    assert model.importance(draws=2).table.index[0] == "ndvi"
    holed = with_holes(cube, 0)
    maps = assert_map_equals_patches(holed, model, tile_size=13)

    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match=f"family '{family.family}' is not built in. Register it"):
        xs.load_model(tmp_path / "model")
    xs.register_model("new", family())
    loaded = xs.load_model(tmp_path / "model")
    assert loaded.config == model.config
    assert_same_map(holed.dsm.predict(loaded, bands=list(maps), probe=False).compute(), maps)


def test_a_new_family_is_tuned_and_stacked_by_its_name(samples):
    xs.register_model("peak", Peak(), {"penalty": [1.0, 1e4]})
    run = samples.dsm.train("peak", tune_length=2, resampling=xs.SpatialCV(k=2), n_seeds=1)
    assert run.summary.penalty.tolist() == [1.0, 1e4]
    assert xs.Stack(members={"mine": "peak"}).members == {"mine": Peak()}
