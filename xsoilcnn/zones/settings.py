"""The options of a zoning, checked once and kept with its result."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from xsoilcnn._core.checks import as_float, as_integer, as_names, require_choice
from xsoilcnn.cube.predictors import FILL_THRESHOLD
from xsoilcnn.mixtures.search import as_component_counts

Nodata = float | Literal["auto"] | None
Direction = Literal["high", "low"]

# The share of the variance that pca=True keeps.
DEFAULT_PCA_SHARE = 0.95
# A zone with its own covariance needs so many sites. A few that happen to lie close would otherwise be one.
MIN_ZONE_SITES = 6


@dataclass(frozen=True)
class Settings:
    """The arguments of `soil_zones`, so that ``soil_zones(table, **vars(zones.settings))`` repeats the call.

    The fields' names are keys of the zones file.
    """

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
    def from_arguments(cls, **arguments: Any) -> "Settings":
        """Check a value for each field, as a user or a file gives it, and convert it to the field's type."""
        for name in ("variables", "depths", "families", "order_by"):
            arguments[name] = _as_optional_names(name, arguments[name])
        for name in ("convert_units", "texture", "scale"):
            require_choice(name, arguments[name], (True, False))
            arguments[name] = bool(arguments[name])
        require_choice("direction", arguments["direction"], ("high", "low"))
        arguments.update(
            pca=_as_pca_share(arguments["pca"]),
            nodata=_as_nodata(arguments["nodata"]),
            n_components=tuple(as_component_counts(arguments["n_components"])),
            log=as_names(arguments["log"]),
            threshold=as_float("threshold", arguments["threshold"], below=1, allow_zero=False),
            sample_size=as_integer("sample_size", arguments["sample_size"], 2),
            random_state=as_integer("random_state", arguments["random_state"], 0),
        )
        return cls(**arguments)

    def resolve_conversion(self, convert_units: bool | None) -> bool | None:
        """Return whether to convert the units of new data, or None if their values are to decide.

        Unless the caller asks for it, nothing is converted for zones that were fitted with ``convert_units=False``.
        """
        if convert_units is None and not self.convert_units:
            return False
        return convert_units


def _as_optional_names(argument: str, value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    names = as_names(value)
    if not names:
        raise ValueError(f"{argument} is empty. Name at least one, or leave it out.")
    return names


def _as_pca_share(pca: Any) -> float | None:
    if pca is None or pca is False:
        return None
    if pca is True:
        return DEFAULT_PCA_SHARE
    if not (isinstance(pca, Real) and 0 < float(pca) <= 1):
        raise ValueError(f"pca must be a share of the variance, above 0 and up to 1, or None; not {pca!r}.")
    return float(pca)


def _as_nodata(nodata: Any) -> Nodata:
    if isinstance(nodata, Real):
        # NaN and absurdly large values are missing in any case.
        return float(nodata) if abs(float(nodata)) < FILL_THRESHOLD else None
    if nodata not in ("auto", None):
        raise ValueError(f"nodata must be a number, 'auto' or None, not {nodata!r}.")
    return nodata
