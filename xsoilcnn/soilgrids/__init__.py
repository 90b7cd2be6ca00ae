"""SoilGrids 2.0 (Poggio et al. 2021, CC BY 4.0) from its published files, in conventional units."""

from xsoilcnn.soilgrids.catalogue import DEPTHS, PROPERTIES
from xsoilcnn.soilgrids.reader import at_points, open_cube
from xsoilcnn.soilgrids.server import Server

__all__ = ["DEPTHS", "PROPERTIES", "Server", "at_points", "open_cube"]
