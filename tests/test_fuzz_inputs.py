"""As test_fuzz.py, for annotations, containers of rows, and scans, by way of `--plan`."""

import contextlib
import io
import tarfile
from pathlib import Path

import pytest
import SimpleITK as sitk

import recordmill
from recordmill import execution
from recordmill.errors import RecordmillError
from recordmill.formats.files import blaming
from recordmill.jobs.annotated.placing import ImageAnnotation, place
from tests import label_files, scan_files
from tests.test_annotations import WRITERS
from tests.test_fuzz import fuzz

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextlib.contextmanager
def as_in_a_run(path):
    """A run makes a reject of any exception, but asks for a report of one that we did not word."""
    try:
        with blaming(path):
            yield
    except RecordmillError as error:
        if error.code == "internal" or "please report" in f"{error} {error.rejects}":
            raise AssertionError(str(error)) from error
        raise


@pytest.mark.parametrize("kind", WRITERS)
def test_annotations(kind):
    write, has_outlines = WRITERS[kind]
    label_files.write_images()
    write()
    config = recordmill.ObjectsConfig(image_dir="images", annotations="labels", output_dir="out")

    def read(path):
        for each in execution.find(config).inputs:
            with as_in_a_run(path):
                own, size = ImageAnnotation.of(each), (label_files.WIDTH, label_files.HEIGHT)
                objects, _ = place(own.reference.load(), own, each.name, size)
                assert all(e.mask is not None for e in objects if has_outlines)

    path = max(Path("labels").rglob("*.*"), key=lambda each: each.stat().st_size)
    fuzz(path.read_bytes(), read, path)


def tar_of(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return file.getvalue()[: 512 * (2 * len(members) + 2)]


CONTAINERS = {
    "csv": b'id,weight,note\n1,0.5,"a, b"\n2,,c\n3,1e3,\n',
    "jsonl": b'{"id": 1, "box": [1, 2.5], "own": {"a": null}}\n{"id": 2, "box": [], "own": {}}\n',
    "fasta": b">a one\nACGT\nAC\n>b\nTTGA\n",
    "fastq": b"@a\nACGT\n+\nIIII\n@b\nTT\n+\n!I\n",
    "tar": tar_of({"a.cls": b"1", "a.txt": b"one", "b.cls": b"2", "b.txt": b"two"}),
}


@pytest.mark.parametrize("suffix", CONTAINERS)
def test_containers(suffix):
    def read(path):
        with as_in_a_run(path):
            recordmill.plan(recordmill.BuildConfig(inputs=[path], rows=True, output_dir="out"))

    fuzz(CONTAINERS[suffix], read, Path(f"rows.{suffix}"), share=0.3)


@pytest.mark.parametrize("form", ["nrrd", "mha", "dicom"])
def test_scans(form):
    values, path = scan_files.body((3, 4, 4)), Path(f"scan.{form}")
    if form == "dicom":
        scan_files.save(scan_files.slices(values), path)
    else:
        sitk.WriteImage(sitk.GetImageFromArray(values), path)

    def read(_):
        with as_in_a_run(str(path)):
            array = recordmill.open_array(path)
            array.read([0] * len(array.shape), [min(side, 4) for side in array.shape])

    damaged = min(path.iterdir()) if path.is_dir() else path
    fuzz(damaged.read_bytes(), read, damaged)
