"""From what the user declares, and what the data show, to predictor types and target units."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_names, join_names, require_known
from xsoilcnn.cube.predictors import (
    HISTORY,
    MAX_CODE,
    TYPE_ATTRIBUTE,
    Predictor,
    PredictorType,
    find_missing,
    is_categorical,
)

Names = str | Iterable[str]
Dummies = Literal["auto"] | Iterable[str]

# A detailed soil map has far more units than the points fall in.
MAX_CLASSES, MAX_CLASSES_IN_CHUNK = 256, 1024


def declare_predictors(
    layers: Mapping[str, Mapping[Hashable, Any]],
    *,
    categorical: Names,
    percentage: Names,
    dummy: Dummies,
    percentage_limits: tuple[float, float],
    na_below: Mapping[str, float] | None,
) -> tuple[Predictor, ...]:
    """Describe each of `layers`, given as name and attributes, before any value is seen."""
    names = list(layers)
    types: dict[str, PredictorType] = {name: "categorical" for name in names if is_categorical(layers[name])}
    declared: dict[PredictorType, Names] = {
        "categorical": categorical,
        "percentage": percentage,
        "dummy": () if isinstance(dummy, str) and dummy == "auto" else dummy,
    }
    for kind, patterns in declared.items():
        for name in _matching(patterns, names, kind):
            if types.setdefault(name, kind) != kind:
                raise ValueError(f"{name!r} is declared both {types[name]} and {kind}. Choose one.")
    lower, upper = map(float, percentage_limits)
    if not lower < upper:
        raise ValueError(f"percentage_limits must be (lower, upper), not {percentage_limits}.")
    floors = {
        name: float(floor)
        for pattern, floor in sorted((na_below or {}).items(), key=lambda item: item[1])
        for name in _matching(pattern, names, "na_below")
    }
    predictors = tuple(
        Predictor(
            name,
            types.get(name, "continuous"),
            na_below=floors.get(name),
            nodata=attrs.get(HISTORY, {}).get("nodata"),
            limits=(lower, upper) if types.get(name) == "percentage" else None,
        )
        for name, attrs in layers.items()
    )
    require_whole_codes(predictors, layers)
    return predictors


def require_whole_codes(predictors: Iterable[Predictor], layers: Mapping[str, Mapping[Hashable, Any]]) -> None:
    for predictor in predictors:
        method = layers[predictor.name].get(HISTORY, {}).get("resampling")
        if predictor.type == "categorical" and method in {"bilinear", "average"}:
            raise ValueError(
                f"{predictor.name!r} is categorical, but its codes were blended by {method} resampling. "
                f"Declare it when opening: xs.open_predictors(..., categorical=[{predictor.name!r}])."
            )


def settle_types(predictors: Sequence[Predictor], centres: np.ndarray, dummy: Dummies) -> tuple[Predictor, ...]:
    """Find the dummies, and check declared types, on the kept rows' (row, predictor) values."""
    settled = []
    for predictor, column in zip(predictors, centres.T, strict=True):
        values = np.unique(column)
        if predictor.type == "categorical":
            _check_classes(predictor.name, values)
        elif predictor.type == "dummy" and not np.isin(values, (0, 1)).all():
            raise ValueError(
                f"{predictor.name!r} is declared a dummy, but holds {join_names(np.setdiff1d(values, (0, 1)), 3)}. "
                "A dummy is 0 or 1; declare class codes with categorical=."
            )
        elif predictor.type == "continuous" and isinstance(dummy, str) and dummy == "auto":
            predictor = replace(predictor, type="dummy") if values.tolist() == [0, 1] else predictor
        settled.append(predictor)
    return tuple(settled)


def require_few_classes(predictors: Sequence[Predictor], block: np.ndarray) -> None:
    """Refuse a measurement that is declared categorical at its first (predictor, y, x) chunk, not after the last."""
    for predictor, plane in zip(predictors, block, strict=True):
        if predictor.type == "categorical" and len(codes := pd.unique(plane.ravel())) > MAX_CLASSES_IN_CHUNK:
            codes = codes[~find_missing(codes[:, None], [predictor])[:, 0]]
            _check_classes(predictor.name, codes, MAX_CLASSES_IN_CHUNK, "in one chunk")


def target_units(units: str | Mapping[str, str] | None, targets: Sequence[str]) -> tuple[str, ...]:
    if isinstance(units, Mapping):
        require_known(units, targets, "target in units:")
        return tuple(units.get(name, "unknown") for name in targets)
    return (units or "unknown",) * len(targets)


def _matching(patterns: Names, names: Sequence[str], what: str) -> list[str]:
    """Each pattern is a name or, failing that, a regular expression that must match whole names."""
    found = []
    for pattern in as_names(patterns):
        try:
            matches = [pattern] if pattern in names else [name for name in names if re.fullmatch(pattern, name)]
        except re.error:
            matches = []
        if not matches:
            require_known([pattern], names, f"predictor in {what}=:")
        found += matches
    return found


def _check_classes(name: str, codes: np.ndarray, most: int = MAX_CLASSES, where: str = "at the points") -> None:
    if (codes % 1).any():
        raise ValueError(
            f"{name!r} is marked categorical, but holds {codes[codes % 1 != 0][0]:g}, which is no class code. Resample "
            f"classes with xs.open_predictors(like=...). If it is a measurement that inherited the mark from a class "
            f"layer, remove its {TYPE_ATTRIBUTE} and flag_values attributes, for example with .drop_attrs()."
        )
    if len(codes) > most:
        raise ValueError(
            f"{name!r} is declared categorical, but has {len(codes)} classes {where}; the limit is "
            f"{most}. Merge classes or, if it is a measurement, leave it out of categorical=."
        )
    if np.abs(codes).max(initial=0) >= MAX_CODE:
        raise ValueError(
            f"{name!r} has class codes of {MAX_CODE:,} or more, which float32 cannot tell apart. "
            "Number its classes from 1."
        )
