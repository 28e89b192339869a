"""Write Aperio slides of JPEG 2000 tiles."""

import struct

import cv2
import imagecodecs
import tifffile

RGB, YCBCR = 33005, 33003


def rgb_tile(pixels, **options):
    return imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", **options)


def ycbcr_tile(pixels, **options):
    luma, cr, cb = cv2.split(cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb))
    halved = (cv2.resize(one, None, fx=0.5, fy=1, interpolation=cv2.INTER_AREA) for one in (cb, cr))
    return tile_of_planes([luma, *halved], **options)


def tile_of_planes(planes, *, resolutions=3, **options):
    """No encoder at hand halves chroma. So each plane is encoded alone, and the header orders packets by plane."""
    streams = [rgb_tile(plane, resolutions=resolutions, **options) for plane in planes]
    packets = b"".join(one[one.index(b"\xff\x90\x00\x0a") + 14 : -2] for one in streams)
    luma = streams[0]
    sizes = b"\xff\x4f\xff\x51\x00\x2f" + luma[6:40] + bytes([0, 3, 7, 1, 1, 7, 2, 1, 7, 2, 1])
    coding = bytearray(luma[45 : luma.index(b"\xff\x90\x00\x0a")])
    coding[5] = 4
    return (
        sizes + coding + struct.pack(">HHHIBBH", 0xFF90, 10, 0, 14 + len(packets), 0, 1, 0xFF93) + packets + luma[-2:]
    )


def write_aperio(path, tiles, compression, *, shape, tile_px):
    """`tiles` are codestreams, row by row."""
    tifffile.imwrite(
        path,
        iter(tiles),
        shape=(*shape, 3),
        dtype="uint8",
        tile=(tile_px, tile_px),
        compression=compression,
        photometric="rgb",
        description="Aperio\n|AppMag = 40|MPP = 0.25",
        metadata=None,
    )
    return path
