"""The grid, opening and aligning rasters, the encoding of predictors, tiles and halos."""
