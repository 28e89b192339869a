"""Write pixels into the containers that slides come in, each with room for a fault."""

import struct

import cv2
import numpy as np
import tifffile
import zarr
from pydicom import Dataset, dcmread
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.uid import ExplicitVRLittleEndian, VLWholeSlideMicroscopyImageStorage, generate_uid

from wsi_assets.slides.opening import open_slide
from wsi_assets.slides.synthetic import draw_slide

TILE_PX = 256


def specimen(seed=0, *, mpp=0.5, tissue_um=(400, 300)):
    """Return 1040 x 840 pixels, by default."""
    return draw_slide("glands", seed=seed, mpp=mpp, tissue_um=tissue_um, margin_um=60)


def shrunk(pixels, times):
    return cv2.resize(pixels, None, fx=1 / times, fy=1 / times, interpolation=cv2.INTER_AREA)


def padded(pixels, fill=0):
    rows, columns = (-size % TILE_PX for size in pixels.shape[:2])
    return np.pad(pixels, ((0, rows), (0, columns), (0, 0)), constant_values=fill)


def read_fields(path, *, level=0, **options):
    with open_slide(path, **options) as slide:
        shrink = slide.downsamples[level]
        return [
            slide.read(x, y, level=level, width_px=round(width / shrink), height_px=round(height / shrink))
            for x, y, width, height in slide.fields
        ]


def write_tiff(path, levels, *, append=False, **options):
    """Write a tiled TIFF whose first page takes `options`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path, append=append, ome=False) as tiff:
        for number, level in enumerate(levels):
            own = {"subfiletype": 1} if number else options
            tiff.write(np.ascontiguousarray(level), tile=(TILE_PX, TILE_PX), metadata=None, **own)
    return path


def write_ome_tiff(path, images, **options):
    """Write (pixels, µm/px, name) triples, each with one level four times smaller."""
    with tifffile.TiffWriter(path, ome=True, bigtiff=True) as tiff:
        for pixels, mpp, name in images:
            stated = {"Name": name} | ({"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {})
            tiff.write(pixels, tile=(TILE_PX, TILE_PX), subifds=1, metadata=stated, **options)
            tiff.write(shrunk(pixels, 4), tile=(TILE_PX, TILE_PX), subfiletype=1)
    return path


def write_dicom(folder, levels, *, name="level{}.dcm", patient="p1", kind="VOLUME", profile=None):
    """Write one series from {µm/px: pixels}, and return its UID."""
    folder.mkdir(parents=True, exist_ok=True)
    series = generate_uid()
    for number, (mpp, pixels) in enumerate(levels.items()):
        whole = padded(pixels)
        frames = whole.reshape(len(whole) // TILE_PX, TILE_PX, -1, TILE_PX, 3).swapaxes(1, 2)
        tags = dataset(
            ImageType=["DERIVED", "PRIMARY", kind, "RESAMPLED"] if number else ["ORIGINAL", "PRIMARY", kind, "NONE"],
            SOPClassUID=VLWholeSlideMicroscopyImageStorage,
            SOPInstanceUID=generate_uid(),
            PatientID=patient,
            SeriesInstanceUID=series,
            DimensionOrganizationType="TILED_FULL",
            SamplesPerPixel=3,
            PhotometricInterpretation="RGB",
            PlanarConfiguration=0,
            NumberOfFrames=frames.shape[0] * frames.shape[1],
            Rows=TILE_PX,
            Columns=TILE_PX,
            BitsAllocated=8,
            BitsStored=8,
            HighBit=7,
            PixelRepresentation=0,
            TotalPixelMatrixColumns=pixels.shape[1],
            TotalPixelMatrixRows=pixels.shape[0],
            SharedFunctionalGroupsSequence=[dataset(PixelMeasuresSequence=[dataset(PixelSpacing=[mpp / 1000] * 2)])],
            PixelData=frames.tobytes(),
        )
        if profile:
            tags.OpticalPathSequence = [dataset(ICCProfile=profile)]
        tags.file_meta = FileMetaDataset()
        tags.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        tags.save_as(folder / name.format(number), enforce_file_format=True)
    return series


def rewrite_dicom(path, planes, *, encode=None, syntax=None, **values):
    """Give a file these focal planes for its pixels. `encode` compresses a frame, in the transfer `syntax`."""
    tags = dcmread(path)
    tiles = [padded(np.atleast_3d(plane)) for plane in planes]
    frames = [
        np.ascontiguousarray(plane[top : top + TILE_PX, left : left + TILE_PX])
        for plane in tiles
        for top in range(0, plane.shape[0], TILE_PX)
        for left in range(0, plane.shape[1], TILE_PX)
    ]
    tags.update({"NumberOfFrames": len(frames), "TotalPixelMatrixFocalPlanes": len(planes)} | values)
    tags.PixelData = encapsulate(list(map(encode, frames))) if encode else np.array(frames).tobytes()
    tags.file_meta.TransferSyntaxUID = syntax or ExplicitVRLittleEndian
    tags.save_as(path, enforce_file_format=True)


def dataset(**values):
    tags = Dataset()
    tags.update(values)
    return tags


def write_ome_zarr(path, pixels, *, version="0.4", mpp=0.5, **attributes):
    """Write one image, with levels of 1 and 4."""
    group = zarr.open_group(path, mode="w", zarr_format=3 if version == "0.5" else 2)
    datasets = []
    for number, times in enumerate((1, 4)):
        planes = shrunk(pixels, times).transpose(2, 0, 1)
        group.create_array(str(number), data=planes, chunks=(1, TILE_PX, TILE_PX), fill_value=0)
        scale = {"type": "scale", "scale": [1, mpp * times, mpp * times]}
        datasets.append({"path": str(number), "coordinateTransformations": [scale]})
    axes = [{"name": "c", "type": "channel"}, *({"name": name, "type": "space", "unit": "micrometer"} for name in "yx")]
    attributes["multiscales"] = [{"axes": axes, "datasets": datasets}]
    group.attrs.update({"ome": {"version": version, **attributes}} if version == "0.5" else attributes)
    return path


def linear_profile():
    """Return an ICC profile with sRGB's primaries and a gamma of 1."""

    def xyz(*values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(value * 65536) for value in values))

    white = xyz(0.9642, 1, 0.8249)
    tags = {
        b"wtpt": white,
        b"rXYZ": xyz(0.4361, 0.2225, 0.0139),
        b"gXYZ": xyz(0.3851, 0.7169, 0.0971),
        b"bXYZ": xyz(0.1431, 0.0606, 0.7141),
        **dict.fromkeys([b"rTRC", b"gTRC", b"bTRC"], b"curv" + bytes(8)),
    }
    start, table, body = 132 + 12 * len(tags), b"", b""
    for name, value in tags.items():
        table += name + struct.pack(">2I", start + len(body), len(value))
        body += value
    header = struct.pack(">I4xI12s12x4s28x12s48x", start + len(body), 0x02100000, b"mntrRGB XYZ ", b"acsp", white[8:])
    return header + struct.pack(">I", len(tags)) + table + body
