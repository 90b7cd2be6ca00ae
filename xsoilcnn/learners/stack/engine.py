"""Trained stacks, ready to predict."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from xsoilcnn.cube.sphere import Space
from xsoilcnn.learners.protocol import Engine, Member, Patches, Tile
from xsoilcnn.learners.stack.kriging import Surface

if TYPE_CHECKING:
    from xsoilcnn.learners.stack.config import Stack


class StackEngine(Engine):
    def __init__(self, config: "Stack", members: Sequence[Member], n_channels: int, n_targets: int) -> None:
        self._windows, self._on_sphere = config.forest.used_windows, members[0].info["on_sphere"]
        self._kept = members[0].arrays.get("kept")
        n_channels = n_channels if self._kept is None else len(self._kept)
        self._network = config.cnn.engine([member.part("cnn") for member in members], n_channels, n_targets)
        self._forest = config.forest.engine([member.part("forest") for member in members], n_channels, n_targets)
        self._shares = np.array([member.info["cnn_weight"] for member in members], np.float32)[:, None]
        self._surfaces = {
            (position, target): Surface(**arrays)
            for position, member in enumerate(members)
            for target in range(n_targets)
            if (arrays := member.part(f"kriging{target}").arrays)
        }
        for surface in self._surfaces.values():
            surface.check()

    def predict_patches(self, patches: Patches) -> np.ndarray:
        return self.predict_with_parts(patches)[0]

    def predict_with_parts(self, patches: Patches) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        patches = (patches if self._kept is None else patches.keeping(self._kept)).with_means(self._windows)
        network, forest = self._network.predict_patches(patches), self._forest.predict_patches(patches)
        blend = forest + self._shares * (network - forest)
        parts = {"cnn": network, "context_forest": forest, "forest_and_cnn": blend}
        return self._kriged(blend.copy(), patches.coordinates), parts

    def predict_tile(self, tile: Tile) -> np.ndarray:
        tile = tile if self._kept is None else replace(tile, channels=tile.channels.take(self._kept, axis=-1))
        network, forest = self._network.predict_tile(tile), self._forest.predict_tile(tile)
        return self._kriged(forest + self._shares * (network - forest), tile.coordinates)

    def _kriged(self, blend: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        places = places_of(coordinates, self._on_sphere)
        for (position, target), surface in self._surfaces.items():
            blend[position, :, target] += surface.at(places)
        return blend


def places_of(coordinates: np.ndarray, on_sphere: bool) -> np.ndarray:
    """(row, 3), between which straight lines are distances."""
    return Space.on_sphere(*coordinates.T) if on_sphere else np.pad(coordinates, [(0, 0), (0, 1)])
