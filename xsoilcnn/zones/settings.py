"""The options of a zoning, checked once and kept with its result."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from xsoilcnn._core.checks import as_float, as_integer, as_names, require_choice
from xsoilcnn.cube.predictors import ABSURD
from xsoilcnn.mixtures.search import as_counts

Nodata = float | Literal["auto"] | None
Direction = Literal["high", "low"]

PCA_SHARE = 0.95
# Of a zone with its own covariance. A few sites that happen to lie close would otherwise be one.
MIN_SITES = 6


@dataclass(frozen=True)
class Settings:
    """The arguments of `soil_zones`, so that ``soil_zones(table, **vars(zones.settings))`` repeats it."""

    id: str | None
    variables: tuple[str, ...] | None
    depths: tuple[str, ...] | None
    n_components: tuple[int, ...]
    families: tuple[str, ...] | None
    convert_units: bool
    nodata: Nodata
    texture: bool
    log: tuple[str, ...]
    scale: bool
    pca: float | None
    order_by: tuple[str, ...] | None
    direction: Direction
    threshold: float
    sample_size: int
    random_state: int

    @classmethod
    def of(cls, **given: Any) -> "Settings":
        for name in ("variables", "depths", "families", "order_by"):
            given[name] = None if given[name] is None else as_names(given[name])
            if given[name] == ():
                raise ValueError(f"{name} is empty. Name at least one, or leave it out.")
        for name in ("convert_units", "texture", "scale"):
            require_choice(name, given[name], (True, False))
            given[name] = bool(given[name])
        require_choice("direction", given["direction"], ("high", "low"))
        pca, nodata = given["pca"], given["nodata"]
        pca = PCA_SHARE if pca is True else None if pca is False else pca
        if not (pca is None or (isinstance(pca, Real) and 0 < float(pca) <= 1)):
            raise ValueError(f"pca must be a share of the variance, above 0 and up to 1, or None; not {pca!r}.")
        if not (isinstance(nodata, Real) or nodata in ("auto", None)):
            raise ValueError(f"nodata must be a number, 'auto' or None, not {nodata!r}.")
        if isinstance(nodata, Real):
            nodata = float(nodata) if abs(float(nodata)) < ABSURD else None
        given |= {
            "n_components": tuple(as_counts(given["n_components"])),
            "log": as_names(given["log"]),
            "pca": pca and float(pca),
            "nodata": nodata,
            "threshold": as_float("threshold", given["threshold"], below=1, zero=False),
            "sample_size": as_integer("sample_size", given["sample_size"], 2),
            "random_state": as_integer("random_state", given["random_state"], 0),
        }
        return cls(**given)
