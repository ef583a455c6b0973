"""Regions as each viewer writes them, and DICOM slides."""

import io
import json

import numpy as np
import pydicom
from PIL import Image

# Each region is a class and its rings: the outline, and then any holes. No edge meets a centre.
TUMOR = (
    "Tumor",
    [
        [(300.5, 150.25), (1500.5, 180.75), (1400.25, 1100.5), (380.75, 1000.25)],
        [(700.5, 500.25), (1000.25, 510.5), (990.5, 800.75), (690.25, 790.5)],
    ],
)
STROMA = "Stroma", [[(1700.25, 600.5), (2500.5, 700.25), (2100.75, 1200.5)]]
NEST = "Necrosis", [[(400.5, 250.5), (620.5, 250.5), (620.5, 450.5), (400.5, 450.5)]]
REGIONS = [TUMOR, STROMA, NEST]


def is_inside(x, y, rings):
    """Counts the edges that a ray to the right crosses."""
    edges = [(a, b) for ring in rings for a, b in zip(ring, [*ring[1:], ring[0]], strict=True)]
    crossed = (
        (ay > y) != (by > y) and x < ax + (y - ay) * (bx - ax) / (by - ay)
        for (ax, ay), (bx, by) in edges
    )
    return bool(sum(crossed) % 2)


def feature(label, rings, kind="annotation"):
    geometry = {"type": "Polygon", "coordinates": [[*ring, ring[0]] for ring in rings]}
    classification = {"classification": {"name": label, "color": [200, 0, 0]}} if label else {}
    properties = {"objectType": kind, **classification}
    return {"type": "Feature", "id": "0c0f", "geometry": geometry, "properties": properties}


def qupath(regions, *more):
    features = [*(feature(*region) for region in regions), *more]
    return json.dumps({"type": "FeatureCollection", "features": features}, indent=2)


def old_qupath(regions):
    """A bare list, with multipolygons, and a cell that is no region."""
    features = [feature(*region) for region in [*regions, ("Cell", STROMA[1])]]
    for each in features:
        is_cell = each["properties"]["classification"]["name"] == "Cell"
        each["id"] = "PathCellObject" if is_cell else "PathAnnotationObject"
        each["geometry"] = {
            "type": "MultiPolygon",
            "coordinates": [each["geometry"]["coordinates"]],
        }
        del each["properties"]["objectType"]
    return json.dumps(features)


def slideflow(regions):
    rings = [(label, ring) for label, rings in regions for ring in rings]
    rows = [f"ROI_{at},{label},{x},{y}" for at, (label, ring) in enumerate(rings) for x, y in ring]
    return "\n".join(["roi_name,label,x_base,y_base", *rows, ""])


def asap(regions):
    """It has no holes, so an outline goes in to each and back. The decimal mark is a comma."""

    def annotation(label, rings):
        path = [*rings[0], rings[0][0]]
        for hole in rings[1:]:
            path += [hole[0], *hole[::-1], rings[0][0]]
        corners = "".join(
            f'<Coordinate Order="{at}" X="{x}" Y="{y}" />' for at, (x, y) in enumerate(path)
        ).replace(".", ",")
        return (
            f'<Annotation Name="Annotation" Type="Polygon" PartOfGroup="{label}" Color="#F4FA58">'
            f"<Coordinates>{corners}</Coordinates></Annotation>"
        )

    body = "".join(annotation(*region) for region in regions)
    return (
        f'<?xml version="1.0"?>\n<ASAP_Annotations><Annotations>{body}</Annotations>'
        "<AnnotationGroups /></ASAP_Annotations>"
    )


def imagescope(regions, kind=0):
    def region(at, ring):
        corners = "".join(f'<Vertex X="{x}" Y="{y}" Z="0"/>' for x, y in ring)
        return (
            f'<Region Id="{at + 1}" Type="{kind}" Text="" NegativeROA="{int(at > 0)}"><Attributes/>'
            f"<Vertices>{corners}</Vertices></Region>"
        )

    layers = "".join(
        f'<Annotation Id="{number}" Name="{label}" Type="4"><Regions><RegionAttributeHeaders/>'
        f"{''.join(region(*each) for each in enumerate(rings))}</Regions></Annotation>\r\n"
        for number, (label, rings) in enumerate(regions, 1)
    )
    return f'<Annotations MicronsPerPixel="0.500000">\r\n{layers}</Annotations>'


WRITERS = {
    "qupath": (".geojson", qupath),
    "old-qupath": (".tif.json", old_qupath),
    "slideflow": (".csv", slideflow),
    "excel": (".CSV", lambda regions: "\ufeff" + _as_excel(slideflow(regions))),
    "asap": (".xml", asap),
    "imagescope": (".xml", imagescope),
}


def _as_excel(text):
    return "Regions;;;\r\n" + text.replace(",", ";").replace(".", ",").replace(
        "\n", "\r\n"
    ).upper().replace("TUMOR", "Tumor").replace("STROMA", "Stroma").replace("NECROSIS", "Necrosis")


def write_dicom_slide(folder, pixels, prefix=""):
    """Writes two levels, each a file of JPEG tiles, at half a micron per pixel."""
    folder.mkdir(parents=True, exist_ok=True)
    series = pydicom.uid.generate_uid()
    for scale in (1, 4):
        level, frames = Image.fromarray(pixels).reduce(scale), []
        for top, left in np.ndindex(-(-level.height // 128), -(-level.width // 128)):
            tile = level.crop((128 * left, 128 * top, 128 * left + 128, 128 * top + 128))
            tile.save(buffer := io.BytesIO(), "JPEG", quality=95, subsampling=1)
            frames.append(buffer.getvalue())
        file, measures, shared = pydicom.Dataset(), pydicom.Dataset(), pydicom.Dataset()
        measures.PixelSpacing = [0.0005 * scale] * 2
        shared.PixelMeasuresSequence = [measures]
        file.update(
            {
                "SOPClassUID": pydicom.uid.VLWholeSlideMicroscopyImageStorage,
                "SOPInstanceUID": pydicom.uid.generate_uid(),
                "SeriesInstanceUID": series,
                "ImageType": ["DERIVED", "PRIMARY", "VOLUME", "RESAMPLED" if scale > 1 else "NONE"],
                "DimensionOrganizationType": "TILED_FULL",
                "SharedFunctionalGroupsSequence": [shared],
                "PhotometricInterpretation": "YBR_FULL_422",
                **{"TotalPixelMatrixColumns": level.width, "TotalPixelMatrixRows": level.height},
                **{"Rows": 128, "Columns": 128, "NumberOfFrames": len(frames)},
                **{"SamplesPerPixel": 3, "BitsAllocated": 8, "BitsStored": 8, "HighBit": 7},
                **{"PixelRepresentation": 0, "PlanarConfiguration": 0},
                "TotalPixelMatrixFocalPlanes": 1,
                "PixelData": pydicom.encaps.encapsulate(frames),
            }
        )
        file.file_meta = pydicom.dataset.FileMetaDataset()
        file.file_meta.TransferSyntaxUID = pydicom.uid.JPEGBaseline8Bit
        file.save_as(folder / f"{prefix}level{scale}.dcm", enforce_file_format=True)
