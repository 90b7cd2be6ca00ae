"""Zones in one zip file, of JSON and Parquet. Neither can carry code, and the zip has checksums."""

import io
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from xsoilcnn._core.formats import dump_record, load_record, reporting_damage
from xsoilcnn._core.storage import Location
from xsoilcnn.mixtures.mixture import Mixture
from xsoilcnn.zones.classifier import Classifier, Features
from xsoilcnn.zones.gaps import Gaps
from xsoilcnn.zones.settings import Settings
from xsoilcnn.zones.soilgrids_units import Units

MANIFEST = "zones.json"
TABLES = ("ids", "places", "values")
ARRAYS = {"centre", "scale", "axes", "shares", "limits", "weights", "means", "covariances"}
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError)


def save(
    file: Location,
    classifier: Classifier,
    bic: pd.DataFrame,
    settings: Settings,
    tables: Mapping[str, pd.DataFrame],
    overwrite: bool,
) -> None:
    if present := file.names():
        if present != [str(file).rpartition("/")[2]] or MANIFEST.encode() not in (file.read() or b"")[:64]:
            raise FileExistsError(f"{file} holds something other than zones. Save to a new file.")
        if not overwrite:
            raise FileExistsError(f"{file} already holds zones. Pass overwrite=True to replace them.")
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(MANIFEST, dump_record("zones", {"settings": asdict(settings), **asdict(classifier)}, indent=1))
        for name, table in {**tables, "bic": bic}.items():
            # The values carry the sites' index, since Parquet loses that of a table without columns.
            plain = table.reset_index(drop=True) if name in {"ids", "places"} else table
            archive.writestr(f"{name}.parquet", _storable(plain).to_parquet())
    file.write(content.getvalue())


def load(file: Location) -> dict[str, Any]:
    """The fields of `SoilZones`."""
    if not file.filesystem[0].isfile(file.filesystem[1]):
        raise FileNotFoundError(f"No zones at {file}. Give the file that zones.save wrote.")
    content = file.read() or b""
    with reporting_damage(f"{file} is not a file of zones, or part of it", *DAMAGE):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        manifest = load_record("zones", members[MANIFEST], f"{MANIFEST} in {file}")
        parts = {"gaps": Gaps, "units": Units, "features": Features, "mixture": Mixture}
        classifier = Classifier(**{name: part(**_with_arrays(manifest[name])) for name, part in parts.items()})
        _require_shapes(classifier)
        tables = {name: pd.read_parquet(io.BytesIO(members[f"{name}.parquet"])) for name in (*TABLES, "bic")}
        for name in ("ids", "places"):
            tables[name] = tables[name].reindex(range(len(tables["values"]))).set_axis(tables["values"].index)
        return tables | {"classifier": classifier, "settings": Settings.of(**manifest["settings"])}


def _storable(table: pd.DataFrame) -> pd.DataFrame:
    """Ids that mix numbers and text become text, since a Parquet column has one type."""

    def is_mixed(labels: Any) -> bool:
        return labels.dtype == object and pd.api.types.infer_dtype(labels).startswith("mixed")

    table = table.astype({name: "string" for name, column in table.items() if is_mixed(column)})
    levels = map(table.index.get_level_values, range(table.index.nlevels))
    return table.set_index([level.astype(str) if is_mixed(level) else level for level in levels])


def _with_arrays(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: np.array(value, np.float64) if name in ARRAYS and isinstance(value, list) else value
        for name, value in fields.items()
    }


def _require_shapes(classifier: Classifier) -> None:
    """The kernels check no bounds."""
    mixture, d = classifier.mixture, len(classifier.features.names)
    if (mixture.means.shape, mixture.covariances.shape) != ((*mixture.weights.shape, d), (len(mixture.weights), d, d)):
        raise ValueError("the mixture does not fit the features")
