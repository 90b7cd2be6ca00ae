"""Predicting with trained stacks, and the names under which a stack's parts are stored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from xsoilcnn.learners.blending import blend
from xsoilcnn.learners.grid_surface import Surface
from xsoilcnn.learners.inputs import Patches, Tile
from xsoilcnn.learners.kriging import KrigedResiduals, Kriging, as_places
from xsoilcnn.learners.protocol import Engine, Learner, Member


def learner_part(name: str, fold: int) -> str:
    """Return the name of the part that holds a learner's model of one inner fold."""
    return f"{name}/{fold}" if fold else name


def kriging_part(target: int) -> str:
    """Return the name of the part that holds a target's kriging."""
    return f"kriging{target}"


def with_shared_means(patches: Patches, windows: tuple[int, ...]) -> Patches:
    """Compute the means over `windows`, if there are any, once for all learners."""
    return patches.with_means(windows) if windows else patches


def stored_weights(members: Sequence[Member], names: Sequence[str]) -> np.ndarray:
    """Return the weights of the learners called `names`, with shape (n_learners, n_members, n_targets)."""
    by_member = []
    for member in members:
        if "weights" in member.info:
            by_member.append([member.info["weights"][name] for name in names])
        else:
            # Formats 1 and 2 hold only a network and a forest, and only the network's weight.
            cnn_weight = np.array(member.info["cnn_weight"])
            by_member.append([cnn_weight, 1 - cnn_weight])
    return np.swapaxes(by_member, 0, 1)


class StackEngine(Engine):
    """The engines of a stack's learners, with each seed's weights and kriging."""

    def __init__(
        self,
        learners: Mapping[str, Learner],
        mean_windows: tuple[int, ...],
        part_names: Sequence[str],
        members: Sequence[Member],
        n_channels: int,
        n_targets: int,
    ) -> None:
        self._mean_windows = mean_windows
        self._part_names = part_names
        self._on_sphere = members[0].info["on_sphere"]
        self._kept_channels = members[0].arrays.get("kept")
        if self._kept_channels is not None:
            n_channels = len(self._kept_channels)

        # Each learner has one engine, for the fold models of all seeds in turn.
        self._n_folds = np.array([_count_folds(member, next(iter(learners))) for member in members])
        self._engines = []
        for name, learner in learners.items():
            parts = []
            for member, n_folds in zip(members, self._n_folds, strict=True):
                parts += [member.part(learner_part(name, fold)) for fold in range(n_folds)]
            self._engines.append(learner.engine(parts, n_channels, n_targets))
        # The new axis stands for the rows.
        self._weights = stored_weights(members, list(learners)).astype(np.float32)[:, :, None]

        # Both are by the positions of the seed and the target.
        self._surfaces: dict[tuple[int, int], Surface] = {}
        self._residuals: dict[tuple[int, int], KrigedResiduals] = {}
        for position, member in enumerate(members):
            for target in range(n_targets):
                arrays = member.part(kriging_part(target)).arrays
                if "knots" in arrays:
                    self._surfaces[position, target] = Surface(**arrays)
                    self._surfaces[position, target].check()
                elif arrays:
                    self._residuals[position, target] = KrigedResiduals(**arrays)
        self._kriging = Kriging(list(self._residuals.values()))

    def predict_patches(self, patches: Patches) -> np.ndarray:
        predictions, _ = self.predict_with_parts(patches)
        return predictions

    def predict_with_parts(self, patches: Patches) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        if self._kept_channels is not None:
            patches = patches.select_channels(self._kept_channels)
        patches = with_shared_means(patches, self._mean_windows)
        by_learner = self._predict_learners(lambda engine: engine.predict_patches(patches))
        blended = blend(by_learner, self._weights)
        parts = dict(zip(self._part_names, [*by_learner, blended], strict=True))
        return self._add_kriging(blended.copy(), patches.coordinates), parts

    def predict_tile(self, tile: Tile) -> np.ndarray:
        if self._kept_channels is not None:
            tile = replace(tile, channels=tile.channels.take(self._kept_channels, axis=-1))
        by_learner = self._predict_learners(lambda engine: engine.predict_tile(tile))
        return self._add_kriging(blend(by_learner, self._weights), tile.coordinates)

    def _predict_learners(self, predict: Callable[[Engine], np.ndarray]) -> np.ndarray:
        """Return each seed's mean over its fold models, with shape (n_learners, n_members, n_samples, n_targets)."""
        seed_starts = np.cumsum(self._n_folds)[:-1]
        by_learner = []
        for engine in self._engines:
            by_learner.append([by_fold.mean(axis=0) for by_fold in np.split(predict(engine), seed_starts)])
        return np.array(by_learner)

    def _add_kriging(self, predictions: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        """Add the kriged residuals to `predictions` in place, and return them."""
        places = as_places(coordinates, self._on_sphere)
        for (position, target), values in zip(self._residuals, self._kriging.at(places), strict=True):
            predictions[position, :, target] += values
        for (position, target), surface in self._surfaces.items():
            predictions[position, :, target] += surface.at(places)
        return predictions


def _count_folds(member: Member, name: str) -> int:
    """Count the models of the learner `name` in one seed. Formats 1 and 2 hold one, and do not list their parts."""
    n_folds = 1
    while learner_part(name, n_folds) in member.info.get("parts", ()):
        n_folds += 1
    return n_folds
