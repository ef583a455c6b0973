"""CT and MR files, as scanners, SimpleITK, nibabel and highdicom write them."""

import itertools
import json
import warnings
from pathlib import Path

import highdicom as hd
import imagecodecs
import nibabel
import numpy as np
import pydicom
from pydicom import uid
from pydicom.sr.codedict import codes

AXIAL = (1, 0, 0, 0, 1, 0)
ORIENTATIONS = [
    "".join(letters)
    for pairs in itertools.permutations(["RL", "AP", "SI"])
    for letters in itertools.product(*pairs)
]
ENCODERS = {
    uid.JPEGLosslessSV1: lambda plane: imagecodecs.jpeg8_encode(
        plane.view("u2"), lossless=True, bitspersample=16
    ),
    uid.JPEG2000Lossless: lambda plane: imagecodecs.jpeg2k_encode(plane, codecformat="j2k"),
}


def body(shape=(6, 20, 24), seed=0):
    return np.random.default_rng(seed).integers(0, 3000, shape).astype(np.int16)


def blobs(shape, seed=0):
    """Returns a noisy image and its mask: an organ of class 1, with a core of class 2."""
    rng = np.random.default_rng(seed)
    centre = np.array(shape) * rng.uniform(0.45, 0.55, 3)
    distance = np.linalg.norm((np.moveaxis(np.indices(shape), 0, -1) - centre) / shape, axis=-1)
    mask = (distance < 0.38).astype(np.uint8) + (distance < 0.22)
    return (rng.normal(100 + 200.0 * mask, 15)).astype(np.int16), mask


def dataset_of(**fields):
    dataset = pydicom.Dataset()
    dataset.update(fields)
    return dataset


def new_file(kind, **fields):
    dataset = dataset_of(SOPClassUID=kind, SOPInstanceUID=uid.generate_uid(), **fields)
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset


def study_of(patient="MRN-4711", study="a"):
    return {
        "PatientID": patient,
        "PatientName": f"Phantom^{patient}",
        "PatientBirthDate": "19610203",
        "PatientSex": "O",
        "StudyInstanceUID": uid.generate_uid(entropy_srcs=[patient, study]),
        "FrameOfReferenceUID": uid.generate_uid(entropy_srcs=[patient, study, "space"]),
        "StudyDate": "20190817",
        "StudyTime": "101500",
        "StudyID": "1",
        "AccessionNumber": "ACC998877",
        "ReferringPhysicianName": "",
    }


def rounded(values):
    return [f"{value:.6f}" for value in values]


def slices(values, spacing=(2.5, 0.8, 0.7), directions=AXIAL, positions=None, **fields):
    """Returns a CT series of (z, y, x). `positions` are in DICOM's coordinates."""
    if positions is None:
        normal = np.cross(directions[:3], directions[3:])
        positions = np.outer(np.arange(len(values)) * spacing[0], normal) + np.array([-9, -7, 31])
    fields = {
        **study_of(fields.pop("patient", "MRN-4711"), fields.pop("study", "a")),
        "Modality": "CT",
        "SeriesInstanceUID": uid.generate_uid(),
        "SeriesNumber": 2,
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "ImageOrientationPatient": rounded(directions),
        "PixelSpacing": rounded(spacing[1:]),
        "SliceThickness": spacing[0],
        "Rows": values.shape[1],
        "Columns": values.shape[2],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": fields.get("BitsStored", 16) - 1,
        "PixelRepresentation": int(values.dtype.kind == "i"),
        **fields,
    }
    return [
        new_file(
            uid.CTImageStorage,
            ImagePositionPatient=rounded(position),
            InstanceNumber=len(values) - at,
            PixelData=plane.tobytes(),
            **fields,
        )
        for at, (plane, position) in enumerate(zip(values, positions, strict=True))
    ]


def compress(dataset, syntax):
    if syntax in ENCODERS:
        planes = dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns)
        dataset.PixelData = pydicom.encaps.encapsulate(list(map(ENCODERS[syntax], planes)))
        dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
    elif syntax.is_compressed:
        dataset.compress(syntax, generate_instance_uid=False)
    dataset.file_meta.TransferSyntaxUID = syntax


def save(datasets, folder, prefix="IM"):
    """The names have no suffix, and say nothing of the order."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    numbers = np.random.default_rng(0).permutation(len(datasets))
    paths = [Path(folder, f"{prefix}{number}") for number in numbers]
    for dataset, path in zip(datasets, paths, strict=True):
        dataset.save_as(path, enforce_file_format=True)
    return paths


def enhanced(series):
    """Returns the series as one multi-frame file, with its frames out of order."""
    series = series[1::2] + series[::2]
    whole = new_file(uid.EnhancedCTImageStorage, NumberOfFrames=len(series))
    moved = "SOP", "ImagePosition", "ImageOrientation", "PixelSpacing", "Rescale", "PixelData"
    whole.update({each.tag: each for each in series[0] if not each.keyword.startswith(moved)})
    whole.SharedFunctionalGroupsSequence = [
        dataset_of(
            PixelMeasuresSequence=[dataset_of(PixelSpacing=series[0].PixelSpacing)],
            PlaneOrientationSequence=[
                dataset_of(ImageOrientationPatient=series[0].ImageOrientationPatient)
            ],
        )
    ]
    whole.PerFrameFunctionalGroupsSequence = [
        dataset_of(
            PlanePositionSequence=[dataset_of(ImagePositionPatient=each.ImagePositionPatient)],
            PixelValueTransformationSequence=[
                dataset_of(RescaleSlope=each.RescaleSlope, RescaleIntercept=each.RescaleIntercept)
            ],
        )
        for each in series
    ]
    whole.PixelData = b"".join(each.PixelData for each in series)
    return whole


def segmentation(series, masks, kind="BINARY"):
    """`masks` are by name, in the order of their numbers."""
    descriptions = [
        hd.seg.SegmentDescription(number, name, codes.SCT.Tissue, codes.SCT.Tissue, "MANUAL")
        for number, name in enumerate(masks, 1)
    ]
    with warnings.catch_warnings(action="ignore"):
        return hd.seg.Segmentation(
            series,
            np.stack(list(masks.values()), -1).astype(np.uint8),
            kind,
            descriptions,
            uid.generate_uid(),
            300,
            uid.generate_uid(),
            1,
            *("maker", "model", "1", "1"),
        )


def structure_set(series, regions):
    """`regions` has, by name, outlines as a slice's number and its corners' rows and columns."""

    def contour(z, corners, kind="CLOSED_PLANAR"):
        to_patient = hd.spatial.ImageToReferenceTransformer.for_image(series[z])
        points = to_patient(np.array(corners, float)[:, ::-1] + 0.5)
        return dataset_of(ContourGeometricType=kind, ContourData=rounded(points.ravel()))

    first = series[0]
    refers = dataset_of(SeriesInstanceUID=first.SeriesInstanceUID)
    return new_file(
        uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        PatientID=first.PatientID,
        StudyInstanceUID=first.StudyInstanceUID,
        SeriesInstanceUID=uid.generate_uid(),
        ReferencedFrameOfReferenceSequence=[
            dataset_of(
                FrameOfReferenceUID=first.FrameOfReferenceUID,
                RTReferencedStudySequence=[dataset_of(RTReferencedSeriesSequence=[refers])],
            )
        ],
        StructureSetROISequence=[
            dataset_of(ROINumber=number, ROIName=name) for number, name in enumerate(regions, 7)
        ],
        ROIContourSequence=[
            dataset_of(ReferencedROINumber=number, ContourSequence=[contour(*e) for e in outlines])
            for number, outlines in enumerate(regions.values(), 7)
        ],
    )


def nifti(values, spacing=(1, 1, 1), orientation="RAS"):
    """Takes z, y, x and any channels, as they lie in RAS."""
    affine = np.diag([*spacing[::-1], 1.0])
    affine[:3, 3] = 5, -11, 17
    image = nibabel.Nifti1Image(values.swapaxes(0, 2), affine)
    image.header.set_xyzt_units("mm")
    ras, wanted = map(nibabel.orientations.axcodes2ornt, ("RAS", orientation))
    return image.as_reoriented(nibabel.orientations.ornt_transform(ras, wanted))


def save_case(folder, name, image, mask, spacing=(1, 1, 1), orientation="RAS", part="Tr"):
    for kind, values in ("images", image), ("labels", mask):
        if values is not None:
            Path(folder, kind + part).mkdir(parents=True, exist_ok=True)
            path = Path(folder, kind + part, f"{name}.nii.gz")
            nifti(values, spacing, orientation).to_filename(path)


def write_task(folder, count=6, shape=(20, 28, 24), spacings=((1, 1, 1),)):
    """As the Decathlon lays it out."""
    for at, spacing in zip(range(count), itertools.cycle(spacings)):
        save_case(folder, f"case_{at}", *blobs(np.add(shape, at % 3), at), spacing)
    description = {
        "modality": {"0": "MRI"},
        "labels": {"0": "background", "1": "organ", "2": "core"},
        "training": [
            {"image": f"./imagesTr/case_{at}.nii.gz", "label": f"./labelsTr/case_{at}.nii.gz"}
            for at in range(count)
        ],
    }
    Path(folder, "dataset.json").write_text(json.dumps(description))


def write_export(folder, patients=4, shape=(8, 32, 32)):
    """Each patient has two studies, each with a CT series and its SEG, a localiser and a report."""
    volumes = {}
    for number, study in itertools.product(range(patients), "ab"):
        patient = f"MRN-471{number}"
        image, mask = blobs(shape, len(volumes))
        who = {"patient": patient, "study": study}
        series = slices(image, SeriesDescription="Abdomen venous", **who)
        masks = {"Liver": mask == 1, "Tumour": mask == 2}
        if number % 2:
            masks = {"tumour": mask == 2, "liver": mask == 1}
        localiser = slices(image[:1], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], **who)
        report = new_file(
            uid.BasicTextSRStorage,
            Modality="SR",
            SeriesInstanceUID=uid.generate_uid(),
            **study_of(**who),
        )
        files = [*series, segmentation(series, masks), *localiser, report]
        save(files, Path(folder, patient, f"20190817-{study}"))
        volumes[series[0].SeriesInstanceUID] = image, mask
    return volumes
