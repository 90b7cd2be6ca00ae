"""The variables that each get an importance: predictors, sets of dummies, single channels, or the user's themes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_names, join_names, require_known, require_unique
from xsoilcnn._core.warnings import warn_user
from xsoilcnn.cube.encoding import Encoding

Themes: TypeAlias = Mapping[str, str | Iterable[str]]
Groups: TypeAlias = Themes | Literal["channel"] | None


@dataclass(frozen=True, eq=False)
class Variables:
    """A division of a model's channels into named variables.

    Attributes
    ----------
    encoding
        The final model's encoding.
    channel_variables
        For each of its channels, the position of the channel's variable in `names`.
    """

    encoding: Encoding
    names: tuple[str, ...]
    channel_variables: np.ndarray

    @classmethod
    def from_groups(cls, encoding: Encoding, training_centres: np.ndarray, groups: Groups) -> "Variables":
        """Divide the channels as `groups` asks. The encoded `training_centres` tell which dummies belong together."""
        if isinstance(groups, str) and groups == "channel":
            require_unique(encoding.channel_names, "channel", "Rename the predictor that looks like another's class.")
            labels = encoding.channel_names
        elif groups is None or isinstance(groups, Mapping):
            labels = _apply_themes(encoding, _default_labels(encoding, training_centres), groups or {})
        else:
            raise TypeError(
                f"groups must be 'channel', or themes such as {{'relief': ['elevation', 'slope']}}, not {groups!r}."
            )
        channel_variables, names = pd.factorize(pd.Series(labels))
        return cls(encoding, tuple(names), channel_variables)

    def __len__(self) -> int:
        return len(self.names)

    def channel_variables_in(self, encoding: Encoding) -> np.ndarray:
        """Return `channel_variables` for a fold's encoding, which may lack some classes and predictors."""
        variable_of = {}
        for channel, variable in zip(self.encoding.channels, self.channel_variables, strict=True):
            variable_of[channel.predictor, channel.code] = variable
        return np.array([variable_of[channel.predictor, channel.code] for channel in encoding.channels])

    def predictors_of(self, variable: int) -> list[int]:
        """Return the positions of the predictors that a variable's channels come from."""
        channels = np.flatnonzero(self.channel_variables == variable)
        return sorted({self.encoding.channels[channel].predictor for channel in channels})

    def per_predictor(self, values: pd.Series) -> pd.Series:
        """Share each variable's value among its channels, and return the mean of each predictor's channels."""
        n_channels = np.bincount(self.channel_variables)
        share_by_variable = values[list(self.names)].to_numpy() / n_channels
        share_by_channel = pd.Series(share_by_variable[self.channel_variables])
        predictors = [predictor.name for predictor in self.encoding.predictors]
        predictor_by_channel = [predictors[channel.predictor] for channel in self.encoding.channels]
        return share_by_channel.groupby(predictor_by_channel).mean().reindex(predictors, fill_value=0.0)


def _default_labels(encoding: Encoding, training_centres: np.ndarray) -> list[str]:
    """Label each channel with its predictor's name, or with the common name of dummies that code one categorical."""
    predictor_by_channel = [encoding.predictors[channel.predictor] for channel in encoding.channels]
    dummies = {}
    for channel, predictor in enumerate(predictor_by_channel):
        if predictor.type == "dummy":
            dummies[predictor.name] = training_centres[:, channel] > 0

    taken_names = {predictor.name for predictor in encoding.predictors}
    label_of_dummy: dict[str, str] = {}
    for label, members in _find_one_hot_sets(dummies, n_words=1):
        while label in taken_names:
            label += "_classes"
        taken_names.add(label)
        label_of_dummy |= dict.fromkeys(members, label)
    return [label_of_dummy.get(predictor.name, predictor.name) for predictor in predictor_by_channel]


def _find_one_hot_sets(dummies: Mapping[str, np.ndarray], n_words: int) -> Iterator[tuple[str, list[str]]]:
    """Yield the prefix and the names of dummies that share at least their first `n_words` and are never 1 together."""
    names_by_prefix = defaultdict(list)
    for name in dummies:
        words = name.split("_")
        if len(words) > n_words:
            names_by_prefix["_".join(words[:n_words])].append(name)
    for prefix, names in names_by_prefix.items():
        are_exclusive = np.sum([dummies[name] for name in names], axis=0).max() <= 1
        next_words = {name.split("_")[n_words] for name in names}
        if are_exclusive and len(next_words) > 1:
            yield prefix, names
        else:
            yield from _find_one_hot_sets({name: dummies[name] for name in names}, n_words + 1)


def _apply_themes(encoding: Encoding, default_labels: list[str], themes: Themes) -> list[str]:
    """Label each channel with its theme, or with its default label if it is in none."""
    channels_by_name = _channels_by_name(encoding, default_labels)
    theme_of_channel = _assign_themes(themes, channels_by_name)

    labels_outside_themes = {label for channel, label in enumerate(default_labels) if channel not in theme_of_channel}
    clashes = labels_outside_themes & set(theme_of_channel.values())
    if clashes:
        raise ValueError(f"The group {min(clashes)!r} has the name of a variable that is not in it. Rename the group.")

    labels = [theme_of_channel.get(channel, label) for channel, label in enumerate(default_labels)]
    split_variables = []
    for name in dict.fromkeys(default_labels):
        if len({labels[channel] for channel in channels_by_name[name]}) > 1:
            split_variables.append(name)
    if split_variables:
        warn_user(
            f"The groups split the classes of {join_names(split_variables)}, so altered cells may have two classes "
            "or none."
        )
    return labels


def _channels_by_name(encoding: Encoding, default_labels: list[str]) -> dict[str, set[int]]:
    """Return the channels of each name that a theme may list: a predictor, a set of dummies, or a single channel."""
    channels: dict[str, set[int]] = {predictor.name: set() for predictor in encoding.predictors}
    for position, (channel, channel_name) in enumerate(zip(encoding.channels, encoding.channel_names, strict=True)):
        predictor_name = encoding.predictors[channel.predictor].name
        for name in (predictor_name, default_labels[position], channel_name):
            channels.setdefault(name, set()).add(position)
    return channels


def _assign_themes(themes: Themes, channels_by_name: Mapping[str, set[int]]) -> dict[int, str]:
    """Return the theme of each channel that has one. Refuse themes that are empty or overlap."""
    require_unique(map(str, themes), "group", "Give each its own name.")
    theme_of_channel: dict[int, str] = {}
    for theme, members in themes.items():
        names = as_names(members)
        require_known(names, channels_by_name, f"predictor in the group {theme!r}:")
        if not any(channels_by_name[name] for name in names):
            raise ValueError(f"The group {theme!r} holds no predictor that varies in training. Leave it out.")
        for name in names:
            channels = channels_by_name[name]
            earlier_themes = {theme_of_channel[channel] for channel in channels if channel in theme_of_channel}
            if earlier_themes:
                raise ValueError(
                    f"Groups overlap: {name!r} in {theme!r} is already in {join_names(sorted(earlier_themes))}. "
                    "List each predictor once."
                )
            theme_of_channel |= dict.fromkeys(channels, str(theme))
    return theme_of_channel
