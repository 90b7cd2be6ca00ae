"""Store zones in one zip file, of JSON and Parquet. Neither can carry code, and the zip has checksums."""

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
from xsoilcnn.zones.classifier import Classifier
from xsoilcnn.zones.features import Features
from xsoilcnn.zones.gaps import Gaps
from xsoilcnn.zones.settings import Settings
from xsoilcnn.zones.soilgrids_units import Units

MANIFEST = "zones.json"
# The manifest is the zip's first member, so its name lies within so many bytes of the start.
HEADER_BYTES = 64
# The tables of `SoilZones`, each of which is a Parquet file.
TABLES = ("ids", "places", "values", "bic")
# These may have no columns, and Parquet then loses the index. They get that of "values" when they are read.
TABLES_WITHOUT_INDEX = ("ids", "places")
# The fields of `Features` and `Mixture` that are arrays, and so lists in JSON.
ARRAY_FIELDS = {"centre", "scale", "axes", "shares", "limits", "weights", "means", "covariances"}
# What reading a damaged file may raise.
DAMAGE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError)


def write_zones_file(
    file: Location, classifier: Classifier, settings: Settings, tables: Mapping[str, pd.DataFrame], overwrite: bool
) -> None:
    """Write the fields of a `SoilZones`, whole or not at all. `tables` has each of the `TABLES`."""
    _require_writable(file, overwrite)
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        manifest = {"settings": asdict(settings), **asdict(classifier)}
        archive.writestr(MANIFEST, dump_record("zones", manifest, indent=1))
        for name in TABLES:
            table = tables[name]
            if name in TABLES_WITHOUT_INDEX:
                table = table.reset_index(drop=True)
            archive.writestr(f"{name}.parquet", _mixed_labels_to_text(table).to_parquet())
    file.write(content.getvalue())


def read_zones_file(file: Location) -> dict[str, Any]:
    """Read the fields of a `SoilZones`, by name."""
    filesystem, path = file.filesystem
    if not filesystem.isfile(path):
        raise FileNotFoundError(f"No zones at {file}. Give the file that zones.save wrote.")
    content = file.read() or b""
    with reporting_damage(f"{file} is not a file of zones, or part of it", *DAMAGE_ERRORS):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        manifest = load_record("zones", members[MANIFEST], f"{MANIFEST} in {file}")
        classifier = _classifier_from_manifest(manifest)
        tables = {name: pd.read_parquet(io.BytesIO(members[f"{name}.parquet"])) for name in TABLES}
        index = tables["values"].index
        for name in TABLES_WITHOUT_INDEX:
            tables[name] = tables[name].reindex(range(len(index))).set_axis(index)
        return {"classifier": classifier, "settings": Settings.from_arguments(**manifest["settings"]), **tables}


def _require_writable(file: Location, overwrite: bool) -> None:
    """Refuse to replace anything but zones, and to replace those without `overwrite`."""
    # A plain file lists itself, and a folder its contents.
    listed = file.names()
    if not listed:
        return
    is_plain_file = listed == [str(file).rpartition("/")[2]]
    header = (file.read() or b"")[:HEADER_BYTES] if is_plain_file else b""
    if MANIFEST.encode() not in header:
        raise FileExistsError(f"{file} holds something other than zones. Save to a new file.")
    if not overwrite:
        raise FileExistsError(f"{file} already holds zones. Pass overwrite=True to replace them.")


def _mixed_labels_to_text(table: pd.DataFrame) -> pd.DataFrame:
    """Turn columns and index levels that mix numbers and text into text, since a Parquet column has one type."""
    table = table.astype({name: "string" for name, column in table.items() if _is_mixed(column)})
    levels = [table.index.get_level_values(i) for i in range(table.index.nlevels)]
    return table.set_index([level.astype(str) if _is_mixed(level) else level for level in levels])


def _is_mixed(labels: pd.Series | pd.Index) -> bool:
    return labels.dtype == object and pd.api.types.infer_dtype(labels).startswith("mixed")


def _classifier_from_manifest(manifest: Mapping[str, Any]) -> Classifier:
    features = Features(**_restore_arrays(manifest["features"]))
    mixture = Mixture(**_restore_arrays(manifest["mixture"]))
    _require_matching_shapes(mixture, len(features.names))
    return Classifier(Gaps(**manifest["gaps"]), Units(**manifest["units"]), features, mixture)


def _restore_arrays(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: np.array(value, np.float64) if name in ARRAY_FIELDS and isinstance(value, list) else value
        for name, value in fields.items()
    }


def _require_matching_shapes(mixture: Mixture, n_features: int) -> None:
    """Refuse arrays of the wrong shapes, since the kernels check no bounds."""
    n_components = mixture.n_components
    shapes = [mixture.weights.shape, mixture.means.shape, mixture.covariances.shape]
    if shapes != [(n_components,), (n_components, n_features), (n_components, n_features, n_features)]:
        raise ValueError("the mixture does not fit the features")
