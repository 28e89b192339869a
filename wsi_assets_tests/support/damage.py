import tifffile


def ruin_tile(path, index):
    """Overwrite one full-resolution tile of a TIFF, leaving the file's structure whole."""
    with tifffile.TiffFile(path) as tiff:
        offset, length = tiff.pages[0].dataoffsets[index], tiff.pages[0].databytecounts[index]
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(length))
