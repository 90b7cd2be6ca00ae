"""A fold plan: the rows that train, validate, calibrate and test."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from xsoilcnn._core.display import Summarised, Summary, aspect_at_latitude, axes_or_new
from xsoilcnn.folds.sites import Sites

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The positions of the training rows, and of the validation rows.
Fold = tuple[np.ndarray, np.ndarray]

# Matplotlib's colour cycle repeats after this many.
MAX_COLOURED_FOLDS = 10


@dataclass(frozen=True, eq=False, repr=False)
class FoldPlan(Summarised):
    """The rows that have each role, as positions along ``sample``.

    Get one from a design's `Design.plan`. scikit-learn accepts a plan as ``cv=``.

    A plan is checked as it is made: roles are disjoint, no row validates twice, no fold is empty, and no
    profile or cell trains a model that scores it.

    Attributes
    ----------
    name : str
        The design as one word, such as "block".
    design : str
        The design in full, with the sizes that it chose and, after a semicolon, what its scores speak for.
    folds : tuple of (ndarray, ndarray)
        The training and the validation rows of each fold.
    test, calibration : ndarray
        Rows that play no part until the final model predicts them: to be scored, or to set its intervals.
    final : ndarray
        Rows that the final model learns from: all but those two sets and the rows too near them.
    groups : ndarray of shape (n_samples,)
        For each row, the block, region or site that was kept whole.
    ids : ndarray of shape (n_samples,)
        Each row's ``sample`` label.
    sites : Sites
        Each row's coordinates, and the rows that share its profile or cell.
    block_size : float or None
        For spatial blocks, their side.
    wasserstein : float or None
        For nearest-neighbour designs, how far the folds' distances are from the map's (W).
    """

    name: str
    design: str
    folds: tuple[Fold, ...]
    test: np.ndarray
    calibration: np.ndarray
    final: np.ndarray
    groups: np.ndarray
    ids: np.ndarray
    sites: Sites
    block_size: float | None = None
    wasserstein: float | None = None

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        """Raise a ValueError that names the first flaw, if there is one."""
        if np.bincount(self.validated, minlength=1).max() > 1:
            raise ValueError("A row validates in more than one fold.")
        is_final = np.zeros(len(self.sites), bool)
        is_final[self.final] = True
        must_be_apart = {
            "the final model and the test set": (self.final, self.test),
            "the final model and the calibration set": (self.final, self.calibration),
            "the test and calibration sets": (self.test, self.calibration),
        }
        for fold, (train, validation) in enumerate(self.folds):
            if not len(train) or not len(validation):
                raise ValueError(
                    f"Fold {fold} has {len(train)} training and {len(validation)} validation rows. "
                    "Use fewer folds, a smaller buffer, or larger groups."
                )
            if not (is_final[train].all() and is_final[validation].all()):
                raise ValueError(f"Fold {fold} uses rows that are reserved for testing or calibration.")
            must_be_apart[f"training and validation in fold {fold}"] = (train, validation)
        for roles, (first, second) in must_be_apart.items():
            shared_rows = second[self.sites.is_near(second, first)]
            if len(shared_rows):
                raise ValueError(
                    f"Sample {self.ids[shared_rows[0]]}, or another row of its profile or cell, is in both {roles}. "
                    "Keep each profile and cell in one role."
                )

    def split(self, X: Any = None, y: object = None, groups: object = None) -> Iterator[Fold]:
        """Iterate over the folds, as a scikit-learn splitter does.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features), optional
            Only checked to have one row per sample.
        y, groups : object, optional
            Ignored. scikit-learn passes them.

        Returns
        -------
        iterator of (ndarray, ndarray)
            The positions of each fold's training and validation rows.
        """
        if X is not None:
            n_rows = np.shape(X)[0]
            if n_rows != len(self.sites):
                raise ValueError(
                    f"X has {n_rows} rows, and the plan was made for {len(self.sites)} samples. "
                    "If points were dropped, select the others with table.loc[plan.ids]."
                )
        return iter(self.folds)

    def get_n_splits(self, X: object = None, y: object = None, groups: object = None) -> int:
        """Count the folds, as a scikit-learn splitter does.

        Parameters
        ----------
        X, y, groups : object, optional
            Ignored. scikit-learn passes them.

        Returns
        -------
        int
            The number of folds.
        """
        return len(self.folds)

    @property
    def test_ids(self) -> np.ndarray:
        """The test rows' labels. Pass them to another design to share the set."""
        return self.ids[self.test]

    @property
    def calibration_ids(self) -> np.ndarray:
        """The calibration rows' labels. Pass them to another design to share the set."""
        return self.ids[self.calibration]

    @property
    def validated(self) -> np.ndarray:
        """The validation rows of all folds, fold by fold."""
        return np.concatenate([validation for _, validation in self.folds])

    @property
    def never_validated(self) -> int:
        """The number of the final model's rows that no fold scores."""
        return len(self.final) - len(self.validated)

    @property
    def sizes(self) -> pd.DataFrame:
        """The number of rows in each fold that train, validate, or are withheld.

        ``near_validation`` and ``near_reserved`` count the rows withheld as too near the fold's validation rows,
        and as too near the test or calibration rows.
        """
        n_near_reserved = len(self.sites) - len(self.final) - len(self.test) - len(self.calibration)
        counts = []
        for train, validation in self.folds:
            n_near_validation = len(self.final) - len(train) - len(validation)
            counts.append((len(train), len(validation), n_near_validation, n_near_reserved))
        columns = ["train", "validation", "near_validation", "near_reserved"]
        return pd.DataFrame(counts, columns=columns).rename_axis("fold")

    def leakage(self) -> pd.DataFrame:
        """Count the scored rows that see what a training row saw.

        Returns
        -------
        pandas.DataFrame
            A row for each fold and reserved set, with its ``n`` scored rows. ``identical`` counts those in a training
            row's cell, on its date, which is a defect. ``overlap_<window>`` counts those whose patch shares a cell
            with a training patch, which near neighbours always do. Each count has its percentage beside it.
        """
        splits: dict[int | str, Fold] = dict(enumerate(self.folds))
        splits["test"] = (self.final, self.test)
        splits["calibration"] = (self.final, self.calibration)
        counts = {name: self._count_leaks(train, scored) for name, (train, scored) in splits.items() if len(scored)}
        return pd.DataFrame(counts.values(), pd.Index(list(counts), name="fold"))

    def _count_leaks(self, train: np.ndarray, scored: np.ndarray) -> dict[str, float]:
        from scipy.spatial import KDTree

        sites = self.sites
        leaks = {"identical": np.isin(sites.inputs[scored], sites.inputs[train])}
        if sites.cells is not None:
            cells_apart, _ = KDTree(sites.cells[train]).query(sites.cells[scored], p=np.inf)
            leaks |= {f"overlap_{window}": cells_apart < window for window in sites.windows if window > 1}
        counts: dict[str, float] = {"n": len(scored)}
        for kind, is_leaking in leaks.items():
            counts[kind] = is_leaking.sum()
            counts[f"{kind}_pct"] = 100 * is_leaking.mean()
        return counts

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Map the rows by role, and the validation rows by fold.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw. By default, a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        ax = axes_or_new(ax, (7, 5))

        def scatter(rows: np.ndarray, label: str, colour: str, marker: str) -> None:
            if len(rows):
                x, y = self.sites.x[rows], self.sites.y[rows]
                ax.scatter(x, y, s=12, color=colour, marker=marker, linewidths=0.6, label=f"{label} ({len(rows)})")

        with_role = np.concatenate([self.final, self.test, self.calibration])
        scatter(np.setdiff1d(self.final, self.validated), "never validated", "0.6", ".")
        scatter(np.setdiff1d(np.arange(len(self.sites)), with_role), "withheld", "0.8", "x")
        if len(self.folds) <= MAX_COLOURED_FOLDS:
            for fold, (_, validation) in enumerate(self.folds):
                scatter(validation, f"fold {fold}", f"C{fold}", "o")
        else:
            scatter(self.validated, f"{len(self.folds)} folds", "C0", "o")
        scatter(self.calibration, "calibration", "0.4", "s")
        scatter(self.test, "test", "black", "^")

        if self.sites.crs.is_geographic:
            ax.set(aspect=aspect_at_latitude(float(np.median(self.sites.y))), xlabel="Longitude", ylabel="Latitude")
        else:
            ax.set(aspect=1, xlabel="x", ylabel="y")
        ax.set_title(self.design.partition(";")[0])
        ax.locator_params(nbins=5)
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        return ax

    def _summary(self) -> Summary:
        rows = f"{len(self.sites)}, of which {len(self.test)} test and {len(self.calibration)} calibration"
        facts = {"Design": self.design, "Rows": rows, "Never validated": str(self.never_validated)}
        return Summary("xsoilcnn.FoldPlan", facts, self.sizes.head(12))
