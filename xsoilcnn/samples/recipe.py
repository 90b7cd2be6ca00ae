"""How a samples Dataset was made, as kept in its attributes."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import xarray as xr
from pyproj import CRS

from xsoilcnn._core.formats import dump_record, load_record, reporting_damage
from xsoilcnn.cube.predictors import Predictor
from xsoilcnn.geo.grid import Resolution
from xsoilcnn.samples.depths import Layer, depth_label
from xsoilcnn.targets.transforms import ScaleName, Transforms

Edge = Literal["fill", "strict"]
EDGES = ("fill", "strict")

RECIPE_ATTRIBUTE = "xsoilcnn_recipe"


@dataclass(frozen=True)
class Recipe:
    """Everything about samples that their arrays do not say.

    Attributes
    ----------
    targets, units, scales
        One entry for each output. With `depths`, those are each property's layers in turn, as in "soc_0-5cm".
    resolution
        The cube's cell size, or None for samples from a table.
    profile, time
        The columns that hold each row's profile id and date, where those apply.
    origin
        The west and north edges of the cube's grid.
    renamed
        The variable that holds each column whose own name was taken.
    options
        Choices that shaped the rows and play no further part, for the record.
    """

    targets: tuple[str, ...]
    units: tuple[str, ...]
    scales: tuple[ScaleName, ...]
    windows: tuple[int, ...]
    predictors: tuple[Predictor, ...]
    crs: str
    resolution: Resolution | None = None
    edge: Edge = "fill"
    profile: str | None = None
    time: str | None = None
    origin: tuple[float, float] | None = None
    renamed: dict[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    depths: tuple[Layer, ...] = ()

    @property
    def transform(self) -> Transforms:
        return Transforms(self.targets, self.scales, len(self.depths) or 1)

    @property
    def properties(self) -> tuple[str, ...]:
        """The targets as the user named them, without their depths."""
        suffix = f"_{depth_label(self.depths[0])}" if self.depths else ""
        return tuple(name.removesuffix(suffix) for name in self.targets[:: len(self.depths) or 1])

    @property
    def on_sphere(self) -> bool:
        return CRS.from_wkt(self.crs).is_geographic

    @property
    def categorical(self) -> list[str]:
        return [predictor.name for predictor in self.predictors if predictor.type == "categorical"]

    @property
    def rules(self) -> list[Any]:
        """What gives the stored values their meaning. Spelled out for digests, which a new field must not change."""
        return [[p.name, p.type, p.na_below, p.nodata, p.limits, p.labels] for p in self.predictors]

    def to_json(self) -> str:
        return dump_record("samples", asdict(self))

    @classmethod
    def of(cls, samples: xr.Dataset) -> "Recipe":
        if not isinstance(samples, xr.Dataset) or RECIPE_ATTRIBUTE not in samples.attrs:
            raise ValueError(
                "These are not samples: they have no recipe in their attributes. "
                "Make samples with cube.dsm.prepare(points, target, windows=...) or xs.from_table(...)."
            )
        return cls.from_json(samples.attrs[RECIPE_ATTRIBUTE])

    @classmethod
    def from_json(cls, text: str, subject: str = "The samples' recipe") -> "Recipe":
        fields = load_record("samples", text, subject)
        with reporting_damage(subject):
            fields |= {key: tuple(fields[key]) for key in ("targets", "units", "scales", "windows")}
            fields["depths"] = tuple(map(tuple, fields["depths"]))
            fields["predictors"] = tuple(map(Predictor.from_dict, fields["predictors"]))
            fields["resolution"] = fields["resolution"] and Resolution(**fields["resolution"])
            fields["origin"] = fields["origin"] and tuple(fields["origin"])
            return cls(**fields)
