"""Reading how a validation sample was drawn, from the arguments of ``validate``."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import join_names
from xsoilcnn._core.warnings import warn_user
from xsoilcnn.evaluation.design_based import SamplingDesign
from xsoilcnn.tables.cells import numeric_column, row_name
from xsoilcnn.tables.names import require_column

# A column of inclusion weights, or the area of each stratum.
Weights: TypeAlias = str | Mapping[Any, float] | pd.Series | None


@dataclass(frozen=True, eq=False)
class DeclaredDesign:
    """The design of a whole table of points. Each target is scored on those rows that it can use.

    Attributes
    ----------
    strata, clusters
        A label for each row.
    weights
        The inclusion weight of each row. It is not used if there are `areas`.
    areas
        The area of each stratum, which its usable rows share.
    description
        The design in words.
    """

    strata: np.ndarray
    clusters: np.ndarray
    weights: np.ndarray
    areas: pd.Series | None
    description: str

    @classmethod
    def from_arguments(
        cls, table: pd.DataFrame, is_used: np.ndarray, strata: str | None, weights: Weights, clusters: str | None
    ) -> "DeclaredDesign":
        """Check the arguments against the rows of `table` that are used."""
        n_rows = len(table)
        stratum_labels = np.zeros(n_rows) if strata is None else _read_labels(table, is_used, strata, "strata")
        cluster_labels = np.arange(n_rows) if clusters is None else _read_labels(table, is_used, clusters, "clusters")
        row_weights = np.ones(n_rows)
        areas = None
        description = "simple random"
        if isinstance(weights, str):
            row_weights = _read_weights(table, is_used, weights)
            description = f"weighted by {weights!r}"
        elif weights is not None:
            areas = _read_areas(weights, strata, n_rows, stratum_labels[is_used])
            description = "weighted by the strata's areas"
        elif strata is not None:
            description = "taken as sampled in proportion to area"
            warn_user(
                "strata= was given without weights=, so each stratum counts by its number of points. Unless they were "
                "sampled in proportion to their areas, give those, as in weights={'forest': 120, 'arable': 480}."
            )
        if strata is not None:
            description = f"{len(pd.unique(stratum_labels[is_used]))} strata, {description}"
        if clusters is not None:
            description += f", in {len(pd.unique(cluster_labels[is_used]))} clusters"
        return cls(stratum_labels, cluster_labels, row_weights, areas, description)

    def for_rows(self, rows: np.ndarray, target: str) -> SamplingDesign:
        """Return the design of the rows at these positions, which hold `target`."""
        strata, labels = pd.factorize(self.strata[rows])
        clusters, _ = pd.factorize(self.clusters[rows])
        if self.areas is None:
            return SamplingDesign(self.weights[rows], strata, clusters)
        unsampled = self.areas.drop(labels)
        if len(unsampled):
            warn_user(
                f"The strata {join_names(unsampled.index)} have no usable point of {target!r}, so its scores leave "
                f"out {unsampled.sum() / self.areas.sum():.1%} of the area. Merge each with a similar stratum."
            )
        area_per_point = self.areas.loc[labels].to_numpy() / np.bincount(strata)
        return SamplingDesign(area_per_point[strata], strata, clusters)


def _read_labels(table: pd.DataFrame, is_used: np.ndarray, name: str, keyword: str) -> np.ndarray:
    if not isinstance(name, str):
        raise TypeError(f"{keyword} must be the name of a column of the points, not {type(name).__name__}.")
    require_column(table, name, f"column of {keyword}")
    is_missing = is_used & (table[name].isna() | (table[name] == "")).to_numpy(bool)
    if is_missing.any():
        raise ValueError(
            f"The column {name!r} is empty in {is_missing.sum()} row(s), such as "
            f"{row_name(table, table.index[is_missing][0])}. With {keyword}=, every point needs a label."
        )
    return table[name].to_numpy(object)


def _read_weights(table: pd.DataFrame, is_used: np.ndarray, name: str) -> np.ndarray:
    weights = numeric_column(table, name, "column of weights")
    is_wrong = is_used & ~_is_positive(weights)
    if is_wrong.any():
        raise ValueError(
            f"The weights {name!r} must be positive, but {row_name(table, table.index[is_wrong][0])} has "
            f"{weights[is_wrong][0]:g}. A weight is the area that a point stands for, or 1 / its inclusion probability."
        )
    return weights


def _read_areas(weights: Any, strata: str | None, n_rows: int, used_labels: np.ndarray) -> pd.Series:
    """Return the area of each stratum. All that have a point need one."""
    # A column of the points could pass for the areas of numbered strata.
    is_by_stratum = isinstance(weights, pd.Series) and (len(weights) != n_rows or weights.index.name == strata)
    if not isinstance(weights, Mapping) and not is_by_stratum:
        raise TypeError("weights must be the name of a column of the points, or a dict from each stratum to its area.")
    if strata is None:
        raise ValueError("weights gives the areas of strata, so name the column that holds them with strata=.")
    areas = pd.Series(weights, dtype=np.float64)
    unknown = [label for label in pd.unique(used_labels) if label not in areas.index]
    if unknown:
        raise ValueError(f"weights has no area for the strata {join_names(unknown)}. It has {join_names(areas.index)}.")
    is_wrong = ~_is_positive(areas.to_numpy())
    if is_wrong.any():
        raise ValueError(f"The areas in weights must be positive, unlike that of {join_names(areas.index[is_wrong])}.")
    return areas


def _is_positive(values: np.ndarray) -> np.ndarray:
    return np.isfinite(values) & (values > 0)
