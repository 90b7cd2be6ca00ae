"""A fold plan: the rows that train, validate, calibrate and test."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from xsoilcnn._core.display import Summarised, Summary, aspect_at, axes_or_new
from xsoilcnn.folds.sites import Sites

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Fold = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False, repr=False)
class FoldPlan(Summarised):
    """Positions along ``sample`` for each role. scikit-learn accepts a plan as ``cv=``.

    A plan is checked as it is made: roles are disjoint, no row validates twice, no fold is empty, and no
    profile or cell trains a model that scores it.

    Attributes
    ----------
    name, design
        The design as one word, such as "block", and in full, with the sizes that it chose.
    folds
        (train, validation) for each fold.
    test, calibration
        Rows that play no part until the final model predicts them: to be scored, or to set its intervals.
    final
        Rows that the final model learns from: all but those two sets and the rows too near them.
    groups
        For each row, the block, region or site that was dealt whole.
    ids
        Each row's ``sample`` label.
    block_size
        For spatial blocks, their side.
    wasserstein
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
        learnable = np.zeros(len(self.sites), bool)
        learnable[self.final] = True
        pairs = {
            "the final model and the test set": (self.final, self.test),
            "the final model and the calibration set": (self.final, self.calibration),
            "the test and calibration sets": (self.test, self.calibration),
        }
        for number, (train, validation) in enumerate(self.folds):
            if not len(train) or not len(validation):
                raise ValueError(
                    f"Fold {number} has {len(train)} training and {len(validation)} validation rows. "
                    "Use fewer folds, a smaller buffer, or larger groups."
                )
            if not (learnable[train].all() and learnable[validation].all()):
                raise ValueError(f"Fold {number} uses rows that are reserved for testing or calibration.")
            pairs[f"training and validation in fold {number}"] = (train, validation)
        for roles, (first, second) in pairs.items():
            if (shared := self.sites.near(second, first)).any():
                raise ValueError(
                    f"Sample {self.ids[second[shared][0]]}, or another row of its profile or cell, is in both {roles}. "
                    "Keep each profile and cell in one role."
                )

    def split(self, X: object = None, y: object = None, groups: object = None) -> Iterator[Fold]:
        """Yield (train, validation) positions. `X`, if given, must have one row per sample."""
        if X is not None and (rows := np.shape(X)[0]) != len(self.sites):  # type: ignore[call-overload]
            raise ValueError(
                f"X has {rows} rows, and the plan was made for {len(self.sites)} samples. "
                "If points were dropped, select the others with table.loc[plan.ids]."
            )
        return iter(self.folds)

    def get_n_splits(self, X: object = None, y: object = None, groups: object = None) -> int:
        return len(self.folds)

    @property
    def test_ids(self) -> np.ndarray:
        """The test rows' labels. Pass them to another design to share the set."""
        return self.ids[self.test]

    @property
    def calibration_ids(self) -> np.ndarray:
        return self.ids[self.calibration]

    @property
    def validated(self) -> np.ndarray:
        """The validation rows of all folds, fold by fold."""
        return np.concatenate([validation for _, validation in self.folds])

    @property
    def never_validated(self) -> int:
        """How many of the final model's rows no fold scores."""
        return len(self.final) - len(self.validated)

    @property
    def sizes(self) -> pd.DataFrame:
        """Rows per fold: training, validating, and withheld as too near its validation rows or the reserved ones."""
        near_reserved = len(self.sites) - len(self.final) - len(self.test) - len(self.calibration)
        rows = [(len(t), len(v), len(self.final) - len(t) - len(v), near_reserved) for t, v in self.folds]
        columns = ["train", "validation", "near_validation", "near_reserved"]
        return pd.DataFrame(rows, columns=columns).rename_axis("fold")

    def leakage(self) -> pd.DataFrame:
        """For each fold and reserved set, the scored rows that see what a training row saw.

        ``identical`` counts those in a training row's cell, on its date: a defect. ``overlap_<window>``
        counts those whose patch shares a cell with a training patch, which near neighbours always do.
        Each has its percentage beside it.
        """
        from scipy.spatial import KDTree

        reserved = {"test": (self.final, self.test), "calibration": (self.final, self.calibration)}
        lines = {}
        for name, (train, scored) in (dict(enumerate(self.folds)) | reserved).items():
            if not len(scored):
                continue
            found = {"identical": np.isin(self.sites.inputs[scored], self.sites.inputs[train])}
            if (cells := self.sites.cells) is not None:
                apart = KDTree(cells[train]).query(cells[scored], p=np.inf)[0]
                found |= {f"overlap_{window}": apart < window for window in self.sites.windows if window > 1}
            lines[name] = {"n": len(scored)}
            for kind, rows in found.items():
                lines[name] |= {kind: rows.sum(), f"{kind}_pct": 100 * rows.mean()}
        return pd.DataFrame(lines.values(), pd.Index(list(lines), name="fold"))

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Map the rows by role, and the validation rows by fold."""
        ax = axes_or_new(ax, (7, 5))
        if len(self.folds) <= 10:
            roles = [(f"fold {i}", rows, f"C{i}", "o") for i, (_, rows) in enumerate(self.folds)]
        else:
            roles = [(f"{len(self.folds)} folds", self.validated, "C0", "o")]
        withheld = np.setdiff1d(range(len(self.sites)), [*self.final, *self.test, *self.calibration])
        roles = [
            ("never validated", np.setdiff1d(self.final, self.validated), "0.6", "."),
            ("withheld", withheld, "0.8", "x"),
            *roles,
            ("calibration", self.calibration, "0.4", "s"),
            ("test", self.test, "black", "^"),
        ]
        for label, rows, colour, marker in roles:
            if len(rows):
                x, y = self.sites.x[rows], self.sites.y[rows]
                ax.scatter(x, y, s=12, color=colour, marker=marker, linewidths=0.6, label=f"{label} ({len(rows)})")
        geographic = self.sites.crs.is_geographic
        ax.set_aspect(aspect_at(float(np.median(self.sites.y))) if geographic else 1)
        ax.set(title=self.design, xlabel="Longitude" if geographic else "x", ylabel="Latitude" if geographic else "y")
        ax.locator_params(nbins=5)
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        return ax

    def _summary(self) -> Summary:
        rows = f"{len(self.sites)}, of which {len(self.test)} test and {len(self.calibration)} calibration"
        facts = {"Design": self.design, "Rows": rows, "Never validated": str(self.never_validated)}
        return Summary("xsoilcnn.FoldPlan", facts, self.sizes.head(12))
