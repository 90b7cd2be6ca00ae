"""Turn soil properties into the features that the mixture is fitted to.

The steps are:

1. *Derive* features: two log-ratios for each texture, and then the other columns, some as logarithms.
2. Keep those that vary and that do not follow from the others.
3. Centre and scale them.
4. Project them on their principal components, if that was asked for.

Values have the shape (n_columns, n_rows), and features the shape (n_features, n_rows).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import join_names
from xsoilcnn._core.warnings import warn_user
from xsoilcnn._core.workers import Caching
from xsoilcnn.mixtures.rounding import rounding_covariance
from xsoilcnn.targets.compositions import to_log_ratios
from xsoilcnn.zones.columns import find_columns, find_textures
from xsoilcnn.zones.settings import Settings

# A feature is constant if its range is no more than this share of its size.
CONSTANT_TOLERANCE = 1e-9
# A feature is redundant if the earlier ones leave less than this share of its spread unexplained.
REDUNDANT_TOLERANCE = 1e-5
# A share of the total variance below this is rounding error.
VARIANCE_TOLERANCE = 1e-12


@dataclass(frozen=True, eq=False)
class Features(Caching):
    """The fitted steps from values to features. Call it on values to apply them.

    The fields' names are keys of the zones file.

    Attributes
    ----------
    columns : sequence of str
        The columns that it takes.
    texture : bool
        Whether clay, sand and silt are replaced by their log-ratios.
    logged : sequence of str
        The columns whose logarithms are taken.
    kept : sequence of int
        The positions of the derived features that are kept.
    centre, scale : ndarray of shape (n_kept,)
        What those features are centred on and divided by.
    axes : ndarray of shape (n_principal_components, n_kept) or None
        The loadings.
    shares : ndarray of shape (n_principal_components,) or None
        Each principal component's share of the variance.
    limits : ndarray of shape (2,) or None
        The lowest and highest value that the result is clipped to.
    """

    columns: Sequence[str]
    texture: bool
    logged: Sequence[str]
    kept: Sequence[int] = ()
    centre: np.ndarray = field(default_factory=lambda: np.empty(0))
    scale: np.ndarray = field(default_factory=lambda: np.empty(0))
    axes: np.ndarray | None = None
    shares: np.ndarray | None = None
    limits: np.ndarray | None = None

    @classmethod
    def fit(cls, columns: Sequence[str], values: np.ndarray, settings: Settings) -> "Features":
        """Fit all the steps on the complete rows of `values`."""
        logged = find_columns(columns, settings.log, "variable in log:")
        features = cls(columns, settings.texture, logged)
        features._require_loggable(values)
        derived = features._derive_complete_rows(values)

        is_kept = features._find_varying(derived)
        if not settings.pca:
            is_kept &= ~features._find_redundant(derived, is_kept)
        derived = derived[is_kept]

        centre = derived.mean(axis=1) if settings.scale or settings.pca else np.zeros(len(derived))
        scale = derived.std(axis=1, ddof=1) if settings.scale else np.ones(len(derived))
        features = replace(features, kept=np.flatnonzero(is_kept).tolist(), centre=centre, scale=scale)
        if settings.pca:
            axes, shares = _principal_axes((derived.T - centre) / scale, settings.pca)
            features = replace(features, axes=axes, shares=shares)
        return features

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Return the features of `values`. A row that lacks any column has NaN."""
        features = self.standardise(values)
        if self.axes is not None:
            # Unlike the @ operator, einsum starts no BLAS threads beside Dask's.
            features = np.einsum("af,fr->ar", self.axes, features)
        if self.limits is not None:
            features = features.clip(*self.limits)
        return features

    def standardise(self, values: np.ndarray) -> np.ndarray:
        """Return the centred and scaled features, before any principal components."""
        derived = self._derive(values)
        if len(self.kept) < len(derived):
            # A gap in a feature that is left out must still leave its row unclassified.
            nan_in_incomplete_rows = 0 * derived.sum(axis=0)
            derived = derived[self.kept] + nan_in_incomplete_rows
        derived -= self.centre[:, None]
        derived /= self.scale[:, None]
        return derived

    def rounding_covariance(self, values: np.ndarray) -> np.ndarray:
        """Return the least covariance that the features of these complete rows resolve."""
        # The two log-ratios of a texture were rounded together. Those of the n-th are derived as 2n and 2n + 1.
        groups = []
        for texture in range(len(self._textures)):
            group = [position for position, derived in enumerate(self.kept) if derived // 2 == texture]
            if group:
                groups.append(group)
        # It is estimated before the principal components, which would hide the ties.
        covariance = rounding_covariance(self.standardise(values), groups)
        return covariance if self.axes is None else self.axes @ covariance @ self.axes.T

    @property
    def names(self) -> list[str]:
        """The names of the features that a call returns."""
        if self.axes is None:
            return self._kept_names
        return [f"PC{i + 1}" for i in range(len(self.axes))]

    @property
    def pca_table(self) -> pd.DataFrame | None:
        """Each principal component's share of the variance and its loadings, or None without components."""
        if self.axes is None or self.shares is None:
            return None
        shares = pd.DataFrame({"variance_share": self.shares, "cumulative": self.shares.cumsum()}, self.names)
        loadings = pd.DataFrame(self.axes, self.names, self._kept_names)
        return pd.concat([shares, loadings], axis=1)

    @cached_property
    def _textures(self) -> dict[str, list[int]]:
        """By depth, the positions of the three columns that become log-ratios."""
        return find_textures(self.columns) if self.texture else {}

    @cached_property
    def _other_columns(self) -> dict[int, str]:
        """By position, the columns that are part of no such texture."""
        texture_parts = {i for parts in self._textures.values() for i in parts}
        return {i: name for i, name in enumerate(self.columns) if i not in texture_parts}

    @property
    def _derived_names(self) -> list[str]:
        ratios = [f"ilr{i}|{depth}".rstrip("|") for depth in self._textures for i in (1, 2)]
        others = [f"log {name}" if name in self.logged else name for name in self._other_columns.values()]
        return ratios + others

    @property
    def _kept_names(self) -> list[str]:
        return [self._derived_names[i] for i in self.kept]

    def _derive(self, values: np.ndarray) -> np.ndarray:
        """Take the log-ratios and the logarithms. A value that has no logarithm becomes NaN."""
        derived = [to_log_ratios(values[parts], axis=0) for parts in self._textures.values()]
        for i, name in self._other_columns.items():
            column = values[i]
            if name in self.logged:
                column = np.log(np.where(column > 0, column, np.nan))
            derived.append(column)
        return np.vstack(derived, dtype=np.float64)

    def _derive_complete_rows(self, values: np.ndarray) -> np.ndarray:
        """Derive the features, and keep the rows that have them all. There must be at least two."""
        derived = self._derive(values)
        derived = derived[:, np.isfinite(derived).all(axis=0)]
        n_complete = derived.shape[1]
        if n_complete < 2:
            n_missing = np.isnan(values).sum(axis=1)
            emptiest = self.columns[int(n_missing.argmax())]
            remedy = f"{emptiest!r} is missing most: leave it out" if n_missing.any() else "Give more sites"
            raise ValueError(
                f"Only {n_complete} of {values.shape[1]} rows have every variable, and zones need many. {remedy}."
            )
        return derived

    def _require_loggable(self, values: np.ndarray) -> None:
        for name in self.logged:
            if name not in self._other_columns.values():
                raise ValueError(f"{name!r} is part of a texture, which is in log-ratios already. Take it out of log.")
            n_not_positive = np.sum(values[list(self.columns).index(name)] <= 0)
            if n_not_positive:
                raise ValueError(
                    f"log= needs positive values, but {name!r} has {n_not_positive} that are not. Replace them, for "
                    "example by half the detection limit, or take it out of log."
                )

    def _find_varying(self, derived: np.ndarray) -> np.ndarray:
        """Mark the derived features that vary, and warn of the others."""
        # A constant log-ratio may be rounding error about 0, so with textures a size counts as at least 1.
        sizes = np.abs(derived).max(axis=1, initial=1 if self._textures else 0)
        is_varying = np.ptp(derived, axis=1) > CONSTANT_TOLERANCE * sizes
        constant = np.compress(~is_varying, self._derived_names).tolist()
        if not is_varying.any():
            raise ValueError(f"{join_names(constant)} never vary, so there is nothing to zone. Choose other variables.")
        if constant:
            warn_user(f"{join_names(constant)} is constant, and is left out of the features.")
        return is_varying

    def _find_redundant(self, derived: np.ndarray, is_varying: np.ndarray) -> np.ndarray:
        """Mark the varying features that are linear in earlier ones, and warn of them.

        Such a feature would make every full covariance singular, and the diagonal families would win with too many
        zones. None is marked if there are too few distinct rows to tell.
        """
        is_redundant = np.zeros(len(derived), bool)
        rows = np.unique(derived[is_varying].T, axis=0)
        n_rows, n_features = rows.shape
        if n_rows > n_features:
            rows -= rows.mean(axis=0)
            unexplained = np.abs(np.diag(np.linalg.qr(rows).R))
            is_redundant[is_varying] = unexplained < REDUNDANT_TOLERANCE * np.linalg.norm(rows, axis=0)
        if is_redundant.any():
            redundant = np.compress(is_redundant, self._derived_names).tolist()
            warn_user(f"{join_names(redundant)} follows from the other features, and is left out of them.")
        return is_redundant


def _principal_axes(rows: np.ndarray, wanted_share: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the fewest principal axes that hold `wanted_share` of the variance, and the share of each.

    `rows` is centred, and has the shape (n_rows, n_features).
    """
    _, singular_values, axes = np.linalg.svd(rows, full_matrices=False)
    shares = singular_values**2 / np.sum(singular_values**2)
    n_needed = int(np.searchsorted(shares.cumsum(), wanted_share - VARIANCE_TOLERANCE)) + 1
    n_axes = min(n_needed, np.sum(shares > VARIANCE_TOLERANCE))
    axes = axes[:n_axes]
    # An axis has no sign of its own, so its largest loading is made positive.
    largest_loadings = axes[np.arange(n_axes), np.abs(axes).argmax(axis=1)]
    return axes * np.sign(largest_loadings)[:, None], shares[:n_axes]
