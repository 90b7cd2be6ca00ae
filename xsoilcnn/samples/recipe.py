"""How a samples Dataset was made, as kept in its attributes."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import xarray as xr
from pyproj import CRS

from xsoilcnn._core.formats import dump_record, load_record, reporting_damage
from xsoilcnn.cube.derived import DerivedLayer, derived_from_record, derived_to_record
from xsoilcnn.cube.predictors import Predictor
from xsoilcnn.geo.grid import Resolution
from xsoilcnn.samples.depths import DepthLayer, depth_label
from xsoilcnn.samples.targets import TargetDeclaration
from xsoilcnn.targets.kinds import TargetSet
from xsoilcnn.targets.scales import ScaleName

Edge = Literal["fill", "strict"]
EDGES = ("fill", "strict")

RECIPE_ATTRIBUTE = "xsoilcnn_recipe"


@dataclass(frozen=True)
class Recipe:
    """Everything about samples that their arrays do not say.

    Attributes
    ----------
    targets : tuple of str
        The name of each output. With `depths`, those are each property's layers in turn, as in "soc_0-5cm".
    units, scales : tuple
        Each output's units, and the scale that it is modelled on.
    windows : tuple of int
        The patch sides in cells, smallest first.
    predictors : tuple of Predictor
        Each predictor's name, type and rules for missing values.
    crs : str
        The CRS of the samples' coordinates, as WKT.
    resolution : Resolution or None
        The cube's cell size, or None for samples from a table.
    edge : {"fill", "strict"}
        Whether a cell needs only its own values, or its whole window.
    profile, time : str or None
        The columns that hold each row's profile id and date, where those apply.
    origin : (float, float) or None
        The west and north edges of the cube's grid.
    renamed : dict
        The variable that holds each column whose own name was taken.
    options : dict
        Choices that shaped the rows and play no further part, for the record.
    depths : tuple of (float, float)
        The top and bottom of each layer in cm, if the targets are by depth.
    derived : tuple of DerivedLayer
        Those of the predictors that are computed from other layers of the cube.
    derived_inputs : tuple of Predictor
        The layers that those are computed from. They need not be predictors themselves.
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
    depths: tuple[DepthLayer, ...] = ()
    derived: tuple[DerivedLayer, ...] = ()
    derived_inputs: tuple[Predictor, ...] = ()

    def __post_init__(self) -> None:
        # A recipe that is narrowed to fewer predictors no longer needs the others' inputs.
        names = {predictor.name for predictor in self.predictors}
        derived = tuple(layer for layer in self.derived if layer.name in names)
        needed = {name for layer in derived for name in layer.inputs}
        inputs = tuple(predictor for predictor in self.derived_inputs if predictor.name in needed)
        object.__setattr__(self, "derived", derived)
        object.__setattr__(self, "derived_inputs", inputs)

    @classmethod
    def from_dataset(cls, samples: xr.Dataset) -> "Recipe":
        """Read the recipe from the attributes of samples.

        Parameters
        ----------
        samples : xarray.Dataset
            The result of ``cube.dsm.prepare`` or ``xs.from_table``.

        Returns
        -------
        Recipe
            How the samples were made.
        """
        if not isinstance(samples, xr.Dataset) or RECIPE_ATTRIBUTE not in samples.attrs:
            raise ValueError(
                "These are not samples: they have no recipe in their attributes. "
                "Make samples with cube.dsm.prepare(points, target, windows=...) or xs.from_table(...)."
            )
        return cls.from_json(samples.attrs[RECIPE_ATTRIBUTE])

    @classmethod
    def from_json(cls, text: str, subject: str = "The samples' recipe") -> "Recipe":
        """Read a stored recipe, of this or any earlier format version.

        Parameters
        ----------
        text : str
            The record that `to_json` wrote.
        subject : str, default "The samples' recipe"
            What to call it in error messages.

        Returns
        -------
        Recipe
            The recipe, once its checksum is verified.
        """
        fields = load_record("samples", text, subject)
        with reporting_damage(subject):
            for key in ("targets", "units", "scales", "windows"):
                fields[key] = tuple(fields[key])
            fields["depths"] = tuple(map(tuple, fields["depths"]))
            fields["predictors"] = tuple(map(Predictor.from_dict, fields["predictors"]))
            if fields["resolution"]:
                fields["resolution"] = Resolution(**fields["resolution"])
            if fields["origin"]:
                fields["origin"] = tuple(fields["origin"])
            # Format versions 1 and 2 have no derived layers.
            fields["derived"] = tuple(derived_from_record(record, subject) for record in fields.get("derived", ()))
            fields["derived_inputs"] = tuple(map(Predictor.from_dict, fields.get("derived_inputs", ())))
            return cls(**fields)

    def require_resolution(self, resolution: Resolution | None, subject: str) -> None:
        """Refuse cells of another size than in training.

        Parameters
        ----------
        resolution : Resolution or None
            The size of the cells that are to be predicted, if they have one.
        subject : str
            The opening of the message, such as "The cube has".
        """
        trained_at = self.resolution
        if trained_at is None or resolution is None or trained_at.matches(resolution):
            return
        raise ValueError(
            f"{subject} a resolution of {resolution}, but the model was trained at {trained_at}, so its windows would "
            "cover other ground. Resample with xs.open_predictors(..., like=a_grid_at_that_resolution), "
            "or train at this one."
        )

    def to_json(self) -> str:
        """Write the recipe as it is stored.

        Returns
        -------
        str
            A JSON record with a format version and a checksum.
        """
        derived = [derived_to_record(layer) for layer in self.derived]
        return dump_record("samples", asdict(self) | {"derived": derived})

    @property
    def target_set(self) -> TargetSet:
        """The targets, with the scales that they are modelled on."""
        return TargetSet(self.targets, self.scales, len(self.depths) or 1)

    @property
    def properties(self) -> tuple[str, ...]:
        """The targets as the user named them, without their depths."""
        if not self.depths:
            return self.targets
        at_first_depth = self.targets[:: len(self.depths)]
        suffix = f"_{depth_label(self.depths[0])}"
        return tuple(name.removesuffix(suffix) for name in at_first_depth)

    @property
    def on_sphere(self) -> bool:
        """Whether the coordinates are longitudes and latitudes."""
        return CRS.from_wkt(self.crs).is_geographic

    @property
    def categorical(self) -> list[str]:
        """The names of the predictors that hold classes."""
        return [predictor.name for predictor in self.predictors if predictor.type == "categorical"]

    @property
    def rules(self) -> list[Any]:
        """What gives the predictors' values their meaning, for digests."""
        rules: list[Any] = [_predictor_rule(predictor) for predictor in self.predictors]
        rules += [derived_to_record(layer) for layer in self.derived]
        rules += [_predictor_rule(predictor) for predictor in self.derived_inputs]
        return rules


def make_recipe(
    targets: TargetDeclaration, predictors: tuple[Predictor, ...], crs: CRS, windows: tuple[int, ...], **fields: Any
) -> Recipe:
    """Build the recipe of new samples, from a cube or from a table. `fields` are any others of `Recipe`."""
    return Recipe(
        targets=targets.names,
        units=targets.repeat_for_depths(targets.units),
        scales=targets.repeat_for_depths(targets.scales),
        depths=targets.depths,
        predictors=predictors,
        crs=crs.to_wkt(),
        windows=windows,
        **fields,
    )


def _predictor_rule(predictor: Predictor) -> list[Any]:
    # Spelled out, since a new field of `Predictor` must not change the digests that files hold.
    return [predictor.name, predictor.type, predictor.na_below, predictor.nodata, predictor.limits, predictor.labels]
