"""The kinds of file that slides and bags come in, by their names."""

from pathlib import Path

from wsi_assets.errors import Status, UnusableSlideError

TIFF_SUFFIXES = frozenset({".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff", ".ptif"})
CAMERA_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp"})
PHOTO_SUFFIXES = CAMERA_SUFFIXES | {".tif", ".tiff"}
DICOM_SUFFIXES = frozenset({".dcm", ".dicom"})
_SCANNER_SUFFIXES = frozenset({".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".vms", ".vmu", ".svslide", ".czi", ".avs"})
READABLE_SUFFIXES = PHOTO_SUFFIXES | TIFF_SUFFIXES | DICOM_SUFFIXES | _SCANNER_SUFFIXES | {".zarr"}
BAG_SUFFIXES = frozenset({".pt", ".h5", ".hdf5"})

BY_BIO_FORMATS = "Convert it to OME-Zarr with bioformats2raw, or export it from QuPath as OME-TIFF"
_BY_ITS_MAKER = "Export it from the scanner's own software as SVS, DICOM or a tiled TIFF"
_UNREAD = {
    ".vsi": ("Olympus VSI", BY_BIO_FORMATS),
    ".oir": ("Olympus OIR", BY_BIO_FORMATS),
    ".oib": ("Olympus OIB", BY_BIO_FORMATS),
    ".nd2": ("Nikon ND2", BY_BIO_FORMATS),
    ".lif": ("Leica LIF", BY_BIO_FORMATS),
    ".ims": ("Imaris IMS", BY_BIO_FORMATS),
    ".zvi": ("Zeiss ZVI", BY_BIO_FORMATS),
    ".afi": ("Aperio AFI", BY_BIO_FORMATS),
    ".ndpis": ("Hamamatsu NDPIS", BY_BIO_FORMATS),
    ".jp2": ("plain JPEG 2000", BY_BIO_FORMATS),
    ".jpx": ("plain JPEG 2000", BY_BIO_FORMATS),
    ".isyntax": ("Philips iSyntax", "Convert it to OME-Zarr with isyntax2raw, or export it as a Philips TIFF"),
    ".i2syntax": ("Philips iSyntax", _BY_ITS_MAKER),
    ".kfb": ("KFBIO", _BY_ITS_MAKER),
    ".sdpc": ("Sqray SDPC", _BY_ITS_MAKER),
    ".mds": ("Motic MDS", _BY_ITS_MAKER),
    ".mdsx": ("Motic MDSX", _BY_ITS_MAKER),
    ".tmap": ("UNIC TMAP", _BY_ITS_MAKER),
    ".zif": ("Zoomify ZIF", _BY_ITS_MAKER),
}
UNREAD_SUFFIXES = frozenset(_UNREAD)
"""Known formats that nothing here reads. They are found all the same, so that they get a status."""
SLIDE_SUFFIXES = READABLE_SUFFIXES | UNREAD_SUFFIXES
_KNOWN_SUFFIXES = SLIDE_SUFFIXES | BAG_SUFFIXES


def without_suffix(name: str) -> str:
    """Strip a known extension only: TCGA's names hold dots of their own."""
    stem, dot, suffix = name.rpartition(".")
    if not stem or (dot + suffix).lower() not in _KNOWN_SUFFIXES:
        return name
    return stem[:-4] if stem.lower().endswith(".ome") else stem


def require_readable_format(path: Path) -> None:
    if known := _UNREAD.get(path.suffix.lower()):
        name, remedy = known
        reason = f"Its format, {name} ({path.suffix.lower()}), cannot be read. {remedy}."
        raise UnusableSlideError(Status.UNSUPPORTED, reason)
