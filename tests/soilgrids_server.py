"""A loopback stand-in for SoilGrids' files: VRTs over striped Homolosine tiles, served with range requests."""

import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from xml.sax.saxutils import escape

import numpy as np
from pyproj import Transformer

from tests.helpers import write_tif

HOMOLOSINE = "+proj=igh +datum=WGS84 +units=m"
TO_HOMOLOSINE = Transformer.from_crs(4326, HOMOLOSINE, always_xy=True)
NORTH = 8_361_000
ROWS = 58_034
NODATA = -32768
# The western edge, columns and tile side. As at ISRIC, the origins are 750 m apart.
GRIDS = {"sand": (-19_949_750, 159_246, 450), "soc": (-19_949_000, 159_243, 450), "bdod": (-19_949_000, 159_243, 600)}
LAYERS = ["sand_0-5cm_mean", "soc_0-5cm_mean", "bdod_0-5cm_mean", "soc_5-15cm_Q0.05", "bdod_0-5cm_uncertainty"]
# Land lies round these places: the Netherlands, both sides of the cut at 40° W, and both sides of the antimeridian.
LAND = [(5.5, 52), (-40.001, 65), (-39.999, 65), (179.999, -17), (-179.999, -17)]


def stored_at(layer, x, y):
    """What the layer holds at Homolosine coordinates. It encodes the cell, and every 29th diagonal is water."""
    across = np.floor(np.divide(x, 250))
    down = np.floor(np.divide(y, 250))
    values = 1 + (across % 97) * 100 + down % 89 * (1 + 20 * LAYERS.index(layer))
    return np.where((across + down) % 29 == 0, NODATA, values)


def expected_at(layer, lon, lat, divisor):
    stored = stored_at(layer, *TO_HOMOLOSINE.transform(lon, lat))
    return np.where(stored == NODATA, np.nan, stored / divisor)


def write_layers(root):
    for layer in LAYERS:
        variable = layer.partition("_")[0]
        west, columns, side = GRIDS[variable]
        sources = []
        around = product(zip(*TO_HOMOLOSINE.transform(*np.transpose(LAND)), strict=True), (-4e4, 4e4), (-4e4, 4e4))
        tiles = {(int(NORTH - y - dy) // 250 // side, int(x + dx - west) // 250 // side) for (x, y), dx, dy in around}
        for i, j in sorted(tiles):
            name = f"{layer}/tileSG-{i:03}-{j:03}/tileSG-{i:03}-{j:03}_1-1.tif"
            left = west + 250 * side * j
            top = NORTH - 250 * side * i
            x, y = np.meshgrid(left + 125 + 250 * np.arange(side), top - 125 - 250 * np.arange(side))
            (root / variable / name).parent.mkdir(parents=True)
            values = stored_at(layer, x, y).astype("int16")
            write_tif(root / variable / name, values, west=left, north=top, cell=250, crs=HOMOLOSINE, nodata=NODATA)
            size = f'xSize="{side}" ySize="{side}"'
            sources.append(
                f'<ComplexSource><SourceFilename relativeToVRT="1">./{escape(name)}</SourceFilename>'
                f'<SourceBand>1</SourceBand><SrcRect xOff="0" yOff="0" {size}/>'
                f'<DstRect xOff="{side * j}" yOff="{side * i}" {size}/><NODATA>{NODATA}</NODATA></ComplexSource>'
            )
        (root / variable / f"{layer}.vrt").write_text(
            f'<VRTDataset rasterXSize="{columns}" rasterYSize="{ROWS}"><SRS>{HOMOLOSINE}</SRS>'
            f"<GeoTransform>{west:.6e}, 250, 0, {NORTH}, 0, -250</GeoTransform>"
            f'<VRTRasterBand dataType="Int16" band="1"><NoDataValue>{NODATA}</NoDataValue>{"".join(sources)}'
            "</VRTRasterBand></VRTDataset>"
        )


class LoopbackSoilGrids(ThreadingHTTPServer):
    """Serves the files under `root`, with the faults that a test asks for.

    ``fault(path, first_byte)`` returns None, an HTTP status, "stall", or the share of the body to send.
    `log` lists each request's path and the size of its body.
    """

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.log = []
        self.fault = lambda path, start: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients hang up on the faults."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        # The first part of the path only tells one test's URLs from another's.
        path = self.path.split("/", 2)[2]
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        fault = self.server.fault(path, int(byte_range[1]) if byte_range else 0)
        file = self.server.root / path
        status = 200
        headers = {"Accept-Ranges": "bytes"}
        if isinstance(fault, int) or not file.is_file():
            status = fault or 404
            body = b"<html><body>Something else</body></html>"
        else:
            body = file.read_bytes()
            if byte_range:
                start = int(byte_range[1])
                end = min(int(byte_range[2]), len(body) - 1)
                status = 206
                headers["Content-Range"] = f"bytes {start}-{end}/{len(body)}"
                body = body[start : end + 1]
        self.server.log.append((path, len(body)))
        if fault == "stall":
            time.sleep(1)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: int(len(body) * fault)] if isinstance(fault, float) else body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass
