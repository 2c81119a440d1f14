"""Writes slides as scanners do, for OpenSlide and our own readers to open."""

import configparser
import struct

import cv2
import imagecodecs
import numpy as np
import pydicom
import tifffile
from pydicom import uid
from pydicom.encaps import encapsulate

TILE = 256


def _tiles(pixels):
    for top in range(0, pixels.shape[0], TILE):
        for left in range(0, pixels.shape[1], TILE):
            part = pixels[top : top + TILE, left : left + TILE]
            yield (left, top, np.pad(part, [(0, TILE - part.shape[0]), (0, TILE - part.shape[1]), (0, 0)], "edge"))


def _jpeg(tile):
    return bytes(imagecodecs.jpeg8_encode(tile, level=92))


def _shrunk(pixels, factor):
    return cv2.resize(pixels, (pixels.shape[1] // factor, pixels.shape[0] // factor), interpolation=cv2.INTER_AREA)


def write_mrxs(path, pixels, scanned, mpp, levels=4, kind="SLIDE_TYPE_BRIGHTFIELD"):
    """`scanned` has one entry for each 256-pixel camera image; the others are left out of the file."""
    folder = path.with_suffix("")
    folder.mkdir()
    path.write_bytes(_jpeg(_shrunk(pixels, 16)))
    slide_id = "0123456789abcdef"
    ini = configparser.ConfigParser()
    ini.optionxform = str
    ini["GENERAL"] = {"SLIDE_ID": slide_id, "SLIDE_TYPE": kind, "OBJECTIVE_MAGNIFICATION": 40}
    ini["GENERAL"].update({"IMAGENUMBER_X": str(scanned.shape[1]), "IMAGENUMBER_Y": str(scanned.shape[0])})
    ini["HIERARCHICAL"] = {
        "HIER_COUNT": 1,
        "NONHIER_COUNT": 0,
        "INDEXFILE": "Index.dat",
        "HIER_0_NAME": "Slide zoom level",
        "HIER_0_COUNT": levels,
    }
    ini["DATAFILE"] = {"FILE_COUNT": levels} | {f"FILE_{level}": f"Data{level:04}.dat" for level in range(levels)}
    pages = []
    for level in range(levels):
        factor = 2**level
        ini["HIERARCHICAL"][f"HIER_0_VAL_{level}_SECTION"] = f"LEVEL_{level}"
        ini[f"LEVEL_{level}"] = {
            **{f"MICROMETER_PER_PIXEL_{axis}": mpp * factor for axis in "XY"},
            **{"OVERLAP_X": 0, "OVERLAP_Y": 0, "DIGITIZER_WIDTH": TILE, "DIGITIZER_HEIGHT": TILE},
            **{"IMAGE_FORMAT": "JPEG", "IMAGE_FILL_COLOR_BGR": 0xFFFFFF, "IMAGE_CONCAT_FACTOR": min(level, 1)},
        }
        stored, entries = b"", []
        filled = np.where(scanned.repeat(TILE, 0).repeat(TILE, 1)[..., None], pixels, 255)
        for left, top, tile in _tiles(_shrunk(filled, factor)):
            column, row = left // TILE * factor, top // TILE * factor
            if scanned[row : row + factor, column : column + factor].any():
                image = _jpeg(tile)
                entries.append(struct.pack("<4i", row * scanned.shape[1] + column, len(stored), len(image), level))
                stored += image
        (folder / f"Data{level:04}.dat").write_bytes(stored)
        pages.append(struct.pack("<2i", len(entries), 0) + b"".join(entries))
    with (folder / "Slidedat.ini").open("w") as file:
        ini.write(file, space_around_delimiters=False)

    head = b"01.02" + slide_id.encode()
    table = len(head) + 8
    pointers, body = b"", b""
    for page in pages:
        start = table + 4 * levels + len(body)
        pointers += struct.pack("<i", start)
        body += struct.pack("<2i", 0, start + 8) + page
    (folder / "Index.dat").write_bytes(head + struct.pack("<2i", table, 0) + pointers + body)
    return path


def write_svs(path, pixels, mpp, compression="jpeg", title="scan"):
    codec = {"jpeg": "JPEG/RGB", "aperio_jp2000_rgb": "J2K/KDU"}[compression]
    options = {"level": 92, "outcolorspace": "rgb"} if compression == "jpeg" else {"codecformat": "j2k"}
    with tifffile.TiffWriter(path) as file:
        for factor in (1, 4):
            description = f"Aperio Image Library v12\r\n(256x256) {codec} Q=92|AppMag = 40|MPP = {mpp}|Title = {title}"
            file.write(
                _shrunk(pixels, factor),
                tile=(TILE, TILE),
                compression=compression,
                compressionargs=options,
                description=description,
                metadata=None,
            )
    return path


def write_ome(path, pixels, mpp, *, planar=False, **options):
    metadata = {"axes": "CYX" if planar else "YXS", "PhysicalSizeX": mpp * 1000, "PhysicalSizeY": mpp * 1000}
    metadata |= {"PhysicalSizeXUnit": "nm", "PhysicalSizeYUnit": "nm"}
    options |= {"tile": (TILE, TILE), "photometric": "minisblack" if planar else "rgb"}
    full, small = (np.moveaxis(level, 2, 0) if planar else level for level in (pixels, _shrunk(pixels, 4)))
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(full, subifds=1, metadata=metadata, **options)
        file.write(small, subfiletype=1, **options)
    return path


def write_dicom(folder, pixels, mpp):
    folder.mkdir()
    series = uid.generate_uid()
    for factor in (1, 4):
        level = _shrunk(pixels, factor)
        frames = [_jpeg(tile) for _, _, tile in _tiles(level)]
        spacing, measures, image = pydicom.Dataset(), pydicom.Dataset(), pydicom.Dataset()
        spacing.PixelSpacing = [mpp * factor / 1000] * 2
        measures.PixelMeasuresSequence = [spacing]
        image.update(
            {
                "SOPClassUID": uid.VLWholeSlideMicroscopyImageStorage,
                "SOPInstanceUID": uid.generate_uid(),
                "SeriesInstanceUID": series,
                "ImageType": ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"]
                if factor == 1
                else ["DERIVED", "PRIMARY", "VOLUME", "RESAMPLED"],
                "DimensionOrganizationType": "TILED_FULL",
                "SharedFunctionalGroupsSequence": [measures],
                "PhotometricInterpretation": "YBR_FULL_422",
                "PixelData": encapsulate(frames),
                **{"TotalPixelMatrixRows": level.shape[0], "TotalPixelMatrixColumns": level.shape[1]},
                **{"Rows": TILE, "Columns": TILE, "NumberOfFrames": len(frames), "SamplesPerPixel": 3},
                **{
                    "BitsAllocated": 8,
                    "BitsStored": 8,
                    "HighBit": 7,
                    "PixelRepresentation": 0,
                    "PlanarConfiguration": 0,
                },
            }
        )
        image.file_meta = pydicom.FileMetaDataset()
        image.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
        image.save_as(folder / f"level{factor}.dcm", enforce_file_format=True)
    return folder
