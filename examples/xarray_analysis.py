"""A map is an ordinary Dataset, so an analysis carries on in xarray.

python examples/xarray_analysis.py
"""

import numpy as np
import shapely

import xsoilcnn as xs

cube, profiles = xs.example_landscape()
model = cube.dsm.fit(profiles, "soc_stock", transform="log", units="t ha-1", n_seeds=1, seeds=3)

# Computed once, since each band alone would run the model again.
maps = cube.dsm.predict(model).compute()

# Average the mean surface, not the median, and only where the model applies.
stock = maps.smeared_mean.where(maps.aoa == 1)
print(stock.groupby(cube.geology).mean().to_series())
print(f"Mean stock: {stock.weighted(np.cos(np.radians(maps.y))).mean():.1f} t/ha")

# Where even the interval's lower bound is high.
surely_rich = (maps.pi90_lower > 50) & (maps.aoa == 1)
print(f"Surely above 50 t/ha: {surely_rich.mean():.0%} of the cells")

# Bounds do not add up as means do, so a total takes its interval from the errors' variogram.
print(maps.dsm.totals(shapely.box(*cube.rio.bounds()), model, area_units="ha")[["total", "lower", "upper"]])

# A scenario is another cube. The probe would take it for a mistake.
greener = cube.assign(ndvi=cube.ndvi + 0.03).dsm.predict(model, bands=["smeared_mean", "aoa"], probe=False).compute()
change = (greener.smeared_mean - stock).where(greener.aoa == 1)
print(f"With 0.03 more NDVI, the model gives {change.mean():+.1f} t/ha")

stock.coarsen(x=4, y=4).mean().to_netcdf("stock_coarse.nc")
stock.rio.reproject("EPSG:32722").rio.to_raster("stock_utm.tif")
