"""Write a small 3DHistech slide that OpenSlide opens: tissue on a larger canvas that was never scanned."""

import struct
from configparser import ConfigParser

import cv2

TILE_PX = 256
_LEVELS = 2
_SLIDE_ID = "0123456789abcdef0123456789abcdef"


def write_mrxs(path, pixels, *, mpp=0.328, first_tile=(4, 2), light="BRIGHTFIELD"):
    """Return the level-0 position of `pixels`. `first_tile` must be even, to line up on both levels."""
    folder = path.with_suffix("")
    folder.mkdir(parents=True)
    across, down = first_tile[0] + pixels.shape[1] // TILE_PX + 6, first_tile[1] + pixels.shape[0] // TILE_PX + 6
    data, pages = bytearray(), []
    for level in range(_LEVELS):
        step, page = 2**level, []
        side = TILE_PX * step
        padded = cv2.copyMakeBorder(pixels, 0, side, 0, side, cv2.BORDER_REPLICATE)
        for top in range(0, pixels.shape[0], side):
            for left in range(0, pixels.shape[1], side):
                tile = cv2.resize(padded[top : top + side, left : left + side], (TILE_PX, TILE_PX), None, 0, 0, 3)
                jpeg = cv2.imencode(".jpg", tile[..., ::-1])[1].tobytes()
                index = (first_tile[1] + top // TILE_PX) * across + first_tile[0] + left // TILE_PX
                page.append(struct.pack("<4i", index, len(data), len(jpeg), 0))
                data += jpeg
        pages.append(page)
    (folder / "Data0000.dat").write_bytes(data)
    (folder / "Index.dat").write_bytes(_index(pages))
    _write_settings(folder / "Slidedat.ini", across, down, mpp, light)
    path.write_bytes(cv2.imencode(".jpg", pixels[::16, ::16, ::-1])[1].tobytes())
    return first_tile[0] * TILE_PX, first_tile[1] * TILE_PX


def _index(pages):
    head = b"01.02" + _SLIDE_ID.encode()
    table_at = len(head) + 8
    pointers, lists = b"", b""
    for page in pages:
        at = table_at + 4 * len(pages) + len(lists)
        pointers += struct.pack("<i", at)
        lists += struct.pack("<4i", 0, at + 8, len(page), 0) + b"".join(page)  # An empty page, then the tiles.
    return head + struct.pack("<2i", table_at, 0) + pointers + lists


def _write_settings(path, across, down, mpp, light):
    settings = ConfigParser()
    settings.optionxform = str
    settings["GENERAL"] = {
        "SLIDE_ID": _SLIDE_ID,
        "SLIDE_TYPE": f"SLIDE_TYPE_{light}",
        "IMAGENUMBER_X": across,
        "IMAGENUMBER_Y": down,
        "OBJECTIVE_MAGNIFICATION": 20,
    }
    settings["HIERARCHICAL"] = {
        "INDEXFILE": "Index.dat",
        "HIER_COUNT": 1,
        "NONHIER_COUNT": 0,
        "HIER_0_NAME": "Slide zoom level",
        "HIER_0_COUNT": _LEVELS,
        **{f"HIER_0_VAL_{level}_SECTION": f"LEVEL_{level}" for level in range(_LEVELS)},
    }
    settings["DATAFILE"] = {"FILE_COUNT": 1, "FILE_0": "Data0000.dat"}
    for level in range(_LEVELS):
        settings[f"LEVEL_{level}"] = {
            "IMAGE_CONCAT_FACTOR": min(level, 1),
            "IMAGE_FORMAT": "JPEG",
            "IMAGE_FILL_COLOR_BGR": 0xFFFFFF,
            **dict.fromkeys(["OVERLAP_X", "OVERLAP_Y"], 0),
            **dict.fromkeys(["MICROMETER_PER_PIXEL_X", "MICROMETER_PER_PIXEL_Y"], mpp * 2**level),
            **dict.fromkeys(["DIGITIZER_WIDTH", "DIGITIZER_HEIGHT"], TILE_PX),
        }
    with path.open("w") as file:
        settings.write(file)
