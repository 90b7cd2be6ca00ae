"""From what the user declares, and what the data show, to predictor types and target units."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_names, join_names, require_known, require_unique
from xsoilcnn.cube.derived import DerivedLayer
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.predictors import (
    HISTORY_KEY,
    MAX_CODE,
    TYPE_ATTRIBUTE,
    Predictor,
    PredictorType,
    find_missing,
    is_categorical,
)

Names = str | Iterable[str]
Dummies = Literal["auto"] | Iterable[str]
# Each layer's attributes, by its name.
LayerAttrs = Mapping[str, Mapping[Hashable, Any]]

# At the points. Each class becomes a channel.
MAX_CLASSES = 256
# A detailed soil map has far more units than the points fall in.
MAX_CLASSES_IN_CHUNK = 1024


def declare_predictors(
    layer_attrs: LayerAttrs,
    *,
    categorical: Names,
    percentage: Names,
    dummy: Dummies,
    percentage_limits: tuple[float, float],
    na_below: Mapping[str, float] | None,
) -> tuple[Predictor, ...]:
    """Describe each layer as a predictor, before any value is seen. The keywords are those of ``prepare``."""
    types = _declared_types(layer_attrs, categorical, percentage, dummy)
    lower, upper = map(float, percentage_limits)
    if not lower < upper:
        raise ValueError(f"percentage_limits must be (lower, upper), not {percentage_limits}.")
    floors = _floors(na_below or {}, list(layer_attrs))
    predictors = tuple(
        Predictor(
            name,
            types.get(name, "continuous"),
            na_below=floors.get(name),
            nodata=attrs.get(HISTORY_KEY, {}).get("nodata"),
            limits=(lower, upper) if types.get(name) == "percentage" else None,
        )
        for name, attrs in layer_attrs.items()
    )
    require_whole_codes(predictors, layer_attrs)
    return predictors


def settle_types(predictors: Sequence[Predictor], centres: np.ndarray, dummy: Dummies) -> tuple[Predictor, ...]:
    """Find the dummies, and check the declared types, on the kept rows' values of shape (n_rows, n_predictors)."""
    settled = []
    for predictor, column in zip(predictors, centres.T, strict=True):
        values = np.unique(column)
        if predictor.type == "categorical":
            _require_class_codes(predictor.name, values, MAX_CLASSES, "at the points")
        elif predictor.type == "dummy" and not np.isin(values, (0, 1)).all():
            raise ValueError(
                f"{predictor.name!r} is declared a dummy, but holds {join_names(np.setdiff1d(values, (0, 1)), 3)}. "
                "A dummy is 0 or 1; declare class codes with categorical=."
            )
        elif predictor.type == "continuous" and _is_auto(dummy) and values.tolist() == [0, 1]:
            predictor = replace(predictor, type="dummy")
        settled.append(predictor)
    return tuple(settled)


def target_units(units: str | Mapping[str, str] | None, targets: Sequence[str]) -> tuple[str, ...]:
    """Return each target's units, from one string for all or a mapping by target."""
    if isinstance(units, Mapping):
        require_known(units, targets, "target in units:")
        return tuple(units.get(name, "unknown") for name in targets)
    return (units or "unknown",) * len(targets)


def require_whole_codes(predictors: Iterable[Predictor], layer_attrs: LayerAttrs) -> None:
    """Refuse a categorical predictor whose codes were blended by resampling."""
    for predictor in predictors:
        method = layer_attrs[predictor.name].get(HISTORY_KEY, {}).get("resampling")
        if predictor.type == "categorical" and method in {"bilinear", "average"}:
            raise ValueError(
                f"{predictor.name!r} is categorical, but its codes were blended by {method} resampling. "
                f"Declare it when opening: xs.open_predictors(..., categorical=[{predictor.name!r}])."
            )


def require_few_classes(predictors: Sequence[Predictor], block: np.ndarray) -> None:
    """Refuse a measurement that is declared categorical at its first chunk, and not after reading the last.

    `block` has shape (n_predictors, n_rows, n_columns).
    """
    for predictor, plane in zip(predictors, block, strict=True):
        if predictor.type != "categorical":
            continue
        codes = pd.unique(plane.ravel())
        if len(codes) > MAX_CLASSES_IN_CHUNK:
            is_missing = find_missing(codes[:, None], [predictor])[:, 0]
            _require_class_codes(predictor.name, codes[~is_missing], MAX_CLASSES_IN_CHUNK, "in one chunk")


def require_derivable(derived: Sequence[DerivedLayer], layers: Layers, predictors: Sequence[Predictor]) -> None:
    """Refuse derived layers whose names are taken, or whose inputs are not measurements on the cube's grid."""
    new_names = [layer.name for layer in derived]
    require_unique(new_names, "derived layer", "Give each its own name=.")
    taken = [name for name in new_names if name in layers.available]
    if taken:
        raise ValueError(f"The cube already has {join_names(taken)}. Give the derived layer another name=.")

    classes = {predictor.name for predictor in predictors if predictor.type == "categorical"}
    for layer in derived:
        for name in layer.inputs:
            subject = f"{layer.name!r} cannot be derived from {name!r}"
            if name in new_names:
                raise ValueError(f"{subject}, which is derived itself. Add that layer to the cube first.")
            require_known([name], layers.names, f"input of {layer.name!r}:")
            if name not in layers.on_grid:
                raise ValueError(f"{subject}, which does not vary in space.")
            if name in classes:
                raise ValueError(
                    f"{subject}, which is categorical. For the share of one class, add a layer that is 1 in that "
                    "class and 0 elsewhere, and derive from that."
                )


def _is_auto(dummy: Dummies) -> bool:
    return isinstance(dummy, str) and dummy == "auto"


def _declared_types(
    layer_attrs: LayerAttrs, categorical: Names, percentage: Names, dummy: Dummies
) -> dict[str, PredictorType]:
    """Return the type of each layer that its attributes or the user give one."""
    names = list(layer_attrs)
    types: dict[str, PredictorType] = {name: "categorical" for name in names if is_categorical(layer_attrs[name])}
    patterns_by_type: dict[PredictorType, Names] = {
        "categorical": categorical,
        "percentage": percentage,
        "dummy": () if _is_auto(dummy) else dummy,
    }
    for declared, patterns in patterns_by_type.items():
        for name in _match_names(patterns, names, declared):
            if types.get(name, declared) != declared:
                raise ValueError(f"{name!r} is declared both {types[name]} and {declared}. Choose one.")
            types[name] = declared
    return types


def _floors(na_below: Mapping[str, float], names: Sequence[str]) -> dict[str, float]:
    """Return `na_below` by predictor. Where several patterns match one, the highest value holds."""
    floors = {}
    for pattern, floor in sorted(na_below.items(), key=lambda item: item[1]):
        for name in _match_names(pattern, names, "na_below"):
            floors[name] = float(floor)
    return floors


def _match_names(patterns: Names, names: Sequence[str], keyword: str) -> list[str]:
    """Return the `names` that match. A pattern is a name or, failing that, a regular expression for whole names."""
    matched = []
    for pattern in as_names(patterns):
        try:
            matches = [pattern] if pattern in names else [name for name in names if re.fullmatch(pattern, name)]
        except re.error:
            matches = []
        if not matches:
            require_known([pattern], names, f"predictor in {keyword}=:")
        matched += matches
    return matched


def _require_class_codes(name: str, codes: np.ndarray, max_classes: int, where: str) -> None:
    """Refuse distinct `codes` that are fractions, too many or too large."""
    fractions = codes[codes % 1 != 0]
    if len(fractions):
        raise ValueError(
            f"{name!r} is marked categorical, but holds {fractions[0]:g}, which is no class code. Resample "
            f"classes with xs.open_predictors(like=...). If it is a measurement that inherited the mark from a class "
            f"layer, remove its {TYPE_ATTRIBUTE} and flag_values attributes, for example with .drop_attrs()."
        )
    if len(codes) > max_classes:
        raise ValueError(
            f"{name!r} is declared categorical, but has {len(codes)} classes {where}; the limit is "
            f"{max_classes}. Merge classes or, if it is a measurement, leave it out of categorical=."
        )
    if np.abs(codes).max(initial=0) >= MAX_CODE:
        raise ValueError(
            f"{name!r} has class codes of {MAX_CODE:,} or more, which float32 cannot tell apart. "
            "Number its classes from 1."
        )
