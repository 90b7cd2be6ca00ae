"""Soil zones of a part of São Paulo state, from six SoilGrids rasters.

    python examples/soil_zones.py FOLDER [--out soil_zones.png]

FOLDER holds Clay_5_15.tif, Sand_5_15.tif, Silt_5_15.tif, Soil_carbon_5_15.tif, pH_5_15.tif and Bulk_density_5_15.tif:
SoilGrids 2.0 at 5–15 cm (ISRIC, CC BY 4.0), as distributed with the R package EnvRtype.
"""

import argparse
from pathlib import Path

import xsoilcnn as xs

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder", type=Path)
parser.add_argument("--out", type=Path, default=Path("soil_zones.png"))
arguments = parser.parse_args()

# The files use 0 for towns and water, and do not say so.
cube = xs.open_predictors(arguments.folder, nodata=0)
zones = xs.soil_zones(cube, order_by="Clay")
print(zones)

maps = cube.dsm.zones(zones).compute()
mapped = int(maps.zone.count())
print(
    f"{mapped} of {maps.zone.size} cells are zoned, {float((maps.uncertainty > 0.3).sum()) / mapped:.0%} uncertainly."
)
zones.plot(maps).savefig(arguments.out)
