"""The one way from raw values to zones, for the fitted sites, new sites and tiles alike."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import join_names
from xsoilcnn._core.warnings import warn_user
from xsoilcnn._core.workers import Caching
from xsoilcnn.mixtures.mixture import Membership, Mixture
from xsoilcnn.mixtures.search import rounding_covariance
from xsoilcnn.targets.transforms import to_log_ratios
from xsoilcnn.zones.columns import columns_for, textures
from xsoilcnn.zones.gaps import Gaps
from xsoilcnn.zones.settings import Settings
from xsoilcnn.zones.soilgrids_units import Units

# Of a feature's size, of its spread, and of the largest variance: less than this is rounding error.
CONSTANT, REDUNDANT, EMPTY_AXIS = 1e-9, 1e-5, 1e-12


@dataclass(frozen=True, eq=False)
class Features(Caching):
    """Works on (column, row) values. `kept` are the derived features that vary, and `axes` any components.

    A value beyond any `limits` counts as the nearer one.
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
        draft = cls(columns, settings.texture, columns_for(columns, settings.log, "variable in log:"))
        draft._require_loggable(values)
        derived = draft._derive(values)
        derived = derived[:, np.isfinite(derived).all(axis=0)]
        if derived.shape[1] < 2:
            emptiest = columns[int(np.isnan(values).sum(axis=1).argmax())]
            remedy = f"{emptiest!r} is missing most: leave it out" if np.isnan(values).any() else "Give more sites"
            raise ValueError(
                f"Only {derived.shape[1]} of {values.shape[1]} rows have every variable, and zones need many. {remedy}."
            )
        varies = np.ptp(derived, axis=1) > CONSTANT * np.abs(derived).max(axis=1, initial=bool(draft._textures))
        constant = np.compress(~varies, draft._derived_names).tolist()
        if not varies.any():
            raise ValueError(f"{join_names(constant)} never vary, so there is nothing to zone. Choose other variables.")
        if constant:
            warn_user(f"{join_names(constant)} is constant, and is left out of the features.")
        if not settings.pca and (redundant := _redundant(derived, varies)).any():
            # It would make every full covariance singular, and the diagonal families would win with too many zones.
            names = join_names(np.compress(redundant, draft._derived_names).tolist())
            warn_user(f"{names} follows from the other features, and is left out of them.")
            varies &= ~redundant
        derived = derived[varies]
        centre = derived.mean(axis=1) if settings.scale or settings.pca else np.zeros(len(derived))
        scale = derived.std(axis=1, ddof=1) if settings.scale else np.ones(len(derived))
        fitted = replace(draft, kept=np.flatnonzero(varies).tolist(), centre=centre, scale=scale)
        return fitted._with_axes((derived.T - centre) / scale, settings.pca) if settings.pca else fitted

    @property
    def input_names(self) -> list[str]:
        """The features before any principal components."""
        return [self._derived_names[i] for i in self.kept]

    @property
    def names(self) -> list[str]:
        return self.input_names if self.axes is None else [f"PC{i + 1}" for i in range(len(self.axes))]

    @property
    def pca(self) -> pd.DataFrame | None:
        if self.axes is None or self.shares is None:
            return None
        shares = pd.DataFrame({"variance_share": self.shares, "cumulative": self.shares.cumsum()}, self.names)
        return pd.concat([shares, pd.DataFrame(self.axes, self.names, self.input_names)], axis=1)

    def scaled(self, values: np.ndarray) -> np.ndarray:
        """The (feature, row) values before any principal components. A row that lacks any column has NaN."""
        derived = self._derive(values)
        if len(self.kept) < len(derived):
            derived = derived[self.kept] + 0 * derived.sum(axis=0)
        derived -= self.centre[:, None]
        derived /= self.scale[:, None]
        return derived

    def __call__(self, values: np.ndarray) -> np.ndarray:
        # einsum starts no BLAS threads beside Dask's.
        own = self.scaled(values) if self.axes is None else np.einsum("af,fr->ar", self.axes, self.scaled(values))
        return own if self.limits is None else own.clip(*self.limits)

    def rounding(self, values: np.ndarray) -> np.ndarray:
        """The least covariance that the features of complete rows resolve. Principal components would hide the ties."""
        pairs = [[at for at, i in enumerate(self.kept) if i // 2 == depth] for depth in range(len(self._textures))]
        own = rounding_covariance(self.scaled(values), filter(None, pairs))
        return own if self.axes is None else self.axes @ own @ self.axes.T

    @cached_property
    def _textures(self) -> dict[str, list[int]]:
        return textures(self.columns) if self.texture else {}

    @cached_property
    def _plain(self) -> dict[int, str]:
        parts = {i for own in self._textures.values() for i in own}
        return {i: name for i, name in enumerate(self.columns) if i not in parts}

    @property
    def _derived_names(self) -> list[str]:
        ratios = [f"ilr{i}|{depth}".rstrip("|") for depth in self._textures for i in (1, 2)]
        return ratios + [f"log {name}" if name in self.logged else name for name in self._plain.values()]

    def _derive(self, values: np.ndarray) -> np.ndarray:
        ratios = [to_log_ratios(values[parts], axis=0) for parts in self._textures.values()]
        plain = [
            np.log(np.where(values[i] > 0, values[i], np.nan)) if name in self.logged else values[i]
            for i, name in self._plain.items()
        ]
        return np.vstack([*ratios, *plain], dtype=np.float64)

    def _require_loggable(self, values: np.ndarray) -> None:
        for name in self.logged:
            if name not in self._plain.values():
                raise ValueError(f"{name!r} is part of a texture, which is in log-ratios already. Take it out of log.")
            if count := np.sum(values[list(self.columns).index(name)] <= 0):
                raise ValueError(
                    f"log= needs positive values, but {name!r} has {count} that are not. Replace them, for example "
                    "by half the detection limit, or take it out of log."
                )

    def _with_axes(self, rows: np.ndarray, share: float) -> "Features":
        _, singular, axes = np.linalg.svd(rows, full_matrices=False)
        shares = singular**2 / np.sum(singular**2)
        count = min(int(np.searchsorted(shares.cumsum(), share - EMPTY_AXIS)) + 1, np.sum(shares > EMPTY_AXIS))
        signs = np.sign(axes[np.arange(count), np.abs(axes[:count]).argmax(axis=1)])
        return replace(self, axes=axes[:count] * signs[:, None], shares=shares[:count])


def _redundant(derived: np.ndarray, varies: np.ndarray) -> np.ndarray:
    """Mark the varying features that are linear in earlier ones, if there are enough distinct rows to tell."""
    rows, redundant = np.unique(derived[varies].T, axis=0), np.zeros(len(derived), bool)
    if len(rows) > rows.shape[1]:
        rows -= rows.mean(axis=0)
        redundant[varies] = np.abs(np.diag(np.linalg.qr(rows).R)) < REDUNDANT * np.linalg.norm(rows, axis=0)
    return redundant


# Cells at a time, so that every step between them stays in the processor's cache.
SLAB = 16_384
WITNESSES = 1000


@dataclass(frozen=True, eq=False)
class Classifier:
    """All that a map needs of a zoning, and none of its sites. Values are (column, row)."""

    gaps: Gaps
    units: Units
    features: Features
    mixture: Mixture

    @property
    def columns(self) -> Sequence[str]:
        return self.features.columns

    def converted(self, values: np.ndarray, convert: bool | None) -> np.ndarray:
        """Raw values in the units of the fit, with NaN for gaps."""
        values = self.gaps.masked(values)
        return values / self.units.divisors(values, convert)

    def membership(self, converted: np.ndarray) -> Membership:
        return self.mixture.membership(self.features(converted))

    def planes(self, block: np.ndarray, convert: bool | None) -> np.ndarray:
        """The float32 zone, uncertainty and posteriors of a (column, y, x) block."""
        values = self.gaps.masked(block.reshape(len(block), -1))
        planes = np.full((2 + self.mixture.n_components, values.shape[1]), np.nan, np.float32)
        complete = ~np.isnan(values).any(axis=0)
        if len(cells := np.flatnonzero(complete)):
            divisors = self.units.divisors(values[:, cells[:: len(cells) // WITNESSES + 1]], convert)
            for start in range(cells[0], cells[-1] + 1, SLAB):
                if complete[slab := slice(start, start + SLAB)].any():
                    own = self.membership(values[:, slab] / divisors)
                    planes[0, slab], planes[1, slab] = own.component + 1, 1 - own.certainty
                    planes[2:, slab] = own.posterior
        return planes.reshape(-1, *block.shape[1:])
