"""The units that get an importance: predictors, sets of dummies, single channels, or the user's themes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_names, join_names, require_known, require_unique
from xsoilcnn._core.warnings import warn_user
from xsoilcnn.cube.encoding import Encoding

Groups: TypeAlias = Mapping[str, str | Iterable[str]] | Literal["channel"] | None


@dataclass(frozen=True, eq=False)
class Variables:
    """Every channel of the final model's `encoding` belongs to one of `names`, whose position is its `owner`."""

    encoding: Encoding
    names: tuple[str, ...]
    owner: np.ndarray

    @classmethod
    def of(cls, encoding: Encoding, reference: np.ndarray, groups: Groups) -> "Variables":
        """`reference` holds the training rows' encoded centre cells."""
        if isinstance(groups, str) and groups == "channel":
            require_unique(encoding.channel_names, "channel", "Rename the predictor that looks like another's class.")
            labels = encoding.channel_names
        elif groups is None or isinstance(groups, Mapping):
            labels = _with_themes(encoding, _default_labels(encoding, reference), groups or {})
        else:
            raise TypeError(
                f"groups must be 'channel', or themes such as {{'relief': ['elevation', 'slope']}}, not {groups!r}."
            )
        owner, names = pd.factorize(pd.Series(labels))
        return cls(encoding, tuple(names), owner)

    def __len__(self) -> int:
        return len(self.names)

    def owners_in(self, encoding: Encoding) -> np.ndarray:
        """`owner` for a fold's `encoding`, which lacks the classes and predictors that its rows did not show."""
        owner = {(c.predictor, c.code): own for c, own in zip(self.encoding.channels, self.owner, strict=True)}
        return np.array([owner[channel.predictor, channel.code] for channel in encoding.channels])

    def predictors_of(self, variable: int) -> list[int]:
        return sorted({self.encoding.channels[c].predictor for c in np.flatnonzero(self.owner == variable)})

    def per_predictor(self, values: pd.Series) -> pd.Series:
        """Share each variable's value among its channels, and give each predictor the mean of its own."""
        shares = (values[list(self.names)].to_numpy() / np.bincount(self.owner))[self.owner]
        predictors = [predictor.name for predictor in self.encoding.predictors]
        means = pd.Series(shares).groupby([predictors[c.predictor] for c in self.encoding.channels]).mean()
        return means.reindex(predictors, fill_value=0.0)


def _default_labels(encoding: Encoding, reference: np.ndarray) -> list[str]:
    """Each channel's predictor; or, for dummies that code one categorical, their common name."""
    predictors = [encoding.predictors[channel.predictor] for channel in encoding.channels]
    dummies = {p.name: reference[:, c] > 0 for c, p in enumerate(predictors) if p.type == "dummy"}
    taken = {predictor.name for predictor in encoding.predictors}
    label_of: dict[str, str] = {}
    for name, members in _one_hot_sets(dummies, 1):
        while name in taken:
            name += "_classes"
        taken.add(name)
        label_of |= dict.fromkeys(members, name)
    return [label_of.get(predictor.name, predictor.name) for predictor in predictors]


def _one_hot_sets(dummies: Mapping[str, np.ndarray], depth: int) -> Iterator[tuple[str, list[str]]]:
    """Dummies whose names share their first `depth` words, or more, and that are never 1 together."""
    alike = defaultdict(list)
    for name in dummies:
        if len(words := name.split("_")) > depth:
            alike["_".join(words[:depth])].append(name)
    for prefix, names in alike.items():
        exclusive = np.sum([dummies[name] for name in names], axis=0).max() <= 1
        same_next_word = len({"_".join(name.split("_")[: depth + 1]) for name in names}) == 1
        if exclusive and not same_next_word:
            yield prefix, names
        else:
            yield from _one_hot_sets({name: dummies[name] for name in names}, depth + 1)


def _with_themes(encoding: Encoding, defaults: list[str], themes: Mapping[str, str | Iterable[str]]) -> list[str]:
    channels_of: dict[str, set[int]] = {predictor.name: set() for predictor in encoding.predictors}
    for c, (channel, own_name) in enumerate(zip(encoding.channels, encoding.channel_names, strict=True)):
        for name in (encoding.predictors[channel.predictor].name, defaults[c], own_name):
            channels_of.setdefault(name, set()).add(c)
    require_unique(map(str, themes), "group", "Give each its own name.")
    theme_of: dict[int, str] = {}
    for theme, given in themes.items():
        members = as_names(given)
        require_known(members, channels_of, f"predictor in the group {theme!r}:")
        if not any(channels_of[name] for name in members):
            raise ValueError(f"The group {theme!r} holds no predictor that varies in training. Leave it out.")
        for name in members:
            if earlier := {theme_of[c] for c in channels_of[name] if c in theme_of}:
                raise ValueError(
                    f"Groups overlap: {name!r} in {theme!r} is already in {join_names(sorted(earlier))}. "
                    "List each predictor once."
                )
            theme_of |= dict.fromkeys(channels_of[name], str(theme))
    if clashes := sorted({name for c, name in enumerate(defaults) if c not in theme_of} & set(theme_of.values())):
        raise ValueError(f"The group {clashes[0]!r} has the name of a variable that is not in it. Rename the group.")
    labels = [theme_of.get(c, name) for c, name in enumerate(defaults)]
    if split := [name for name in dict.fromkeys(defaults) if len({labels[c] for c in channels_of[name]}) > 1]:
        warn_user(
            f"The groups split the classes of {join_names(split)}, so altered cells may have two classes or none."
        )
    return labels
