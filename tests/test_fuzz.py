"""Damaged files give a result or one of our own errors, from every parser that we wrote."""

import gzip
import io
import os
import random
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from benchmarks.made_up import make_tiles
from recordmill import (
    FaciesConfig,
    PairsConfig,
    ProteinsConfig,
    PyramidsConfig,
    RecordmillError,
    open_array,
    protein_labels,
)
from recordmill.engine.result import Result
from recordmill.formats.images import open_picture
from recordmill.formats.regions import read_regions
from recordmill.formats.stacks import Stack
from recordmill.formats.tfrecord.framing import frame_records
from recordmill.formats.tfrecord.index import Index, build_index
from recordmill.formats.tfrecord.index_files import encode_index, read_index
from recordmill.inputs.input import Input
from recordmill.inputs.samples import Samples
from recordmill.jobs.facies.gslib import read_gslib
from recordmill.jobs.facies.labels import facies_labels
from recordmill.jobs.proteins.clusters import with_clusters
from recordmill.jobs.proteins.contact_maps import read_contact_map
from recordmill.jobs.proteins.demo import write_protein
from recordmill.jobs.proteins.files import read_names
from recordmill.jobs.proteins.sequences import read_sequence
from recordmill.jobs.proteins.ss3 import read_ss3
from recordmill.jobs.pyramids.labels import from_table
from recordmill.jobs.pyramids.prepare import picture_planes
from recordmill.reading.inference import inferred_members
from recordmill.reading.overlap.naming import stored_name
from recordmill.reading.overlap.survey import _sketch
from recordmill.schemas.example import encode_example
from recordmill.schemas.reading import OverlapConfig, ReadLimits
from tests.array_files import SAVERS
from tests.slide_files import NEST, STROMA, WRITERS

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "150"))
PIECES = [
    b"\n",
    b"\0",
    b",",
    b" ",
    b'"',
    b"-",
    b"#",
    b"1e999",
    b"nan",
    b"9" * 30,
    b"0",
    b"\xff",
    b">",
]
PROTEINS = ProteinsConfig(data_dir=".", output_dir=".")
PYRAMIDS = PyramidsConfig(image_dir=".", output_dir=".")
FRAMES = frame_records(make_tiles("s", 4, 30)).data


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(data) + 1)
        piece = rng.choice(
            [rng.choice(PIECES), rng.randbytes(1), b"", data[rng.randrange(at + 1) : at][:40]]
        )
        data[
            at : at + rng.choice([0, 1, 1, len(piece), 8, 8 + len(data) * (rng.random() < 0.2)])
        ] = piece
    return bytes(data)


def written(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def image_case(kind):
    data = written(
        lambda file: Image.radial_gradient("L").resize((8, 8)).convert("RGB").save(file, kind)
    )

    def read(path):
        with open(path, "rb") as file:
            content = file.read()
        open_picture(path, content, 10**6).check()
        picture_planes(open_picture(path, content, 10**6), PYRAMIDS, [])

    return data, read


def parameters(path):
    config = FaciesConfig(models="m", output_dir=".", parameters=path)
    assert np.isfinite(facies_labels(np.zeros(2), np.arange(4), config)).all()


def label_table(path):
    assert np.isfinite(from_table(path, ["a.png", "b.png"], PYRAMIDS).values).all()


def samples_table(path):
    flags = {"samples": path, "group_column": "patient", "stratify_column": "kind"}
    config = PairsConfig(image_dir=".", train_size=0.5, validation_size=0, **flags)
    Samples.matched(["a.jpg", "b.jpg"], ".", config, Result())


def clusters(path):
    config = ProteinsConfig(data_dir=".", output_dir=".", clusters=path, train_size=0.5)
    with_clusters([Input(name, place=name) for name in ("1abcA", "2xyzB")], config, Result())


def anyones_record(path):
    inferred_members(path, [payload := Path(path).read_bytes()])
    stored_name(payload)
    _sketch([(0, payload)], 0, path, None, OverlapConfig(paths="a", images=True, max_pixels=10**6))


RECORD = {"name": b"a", "raw": bytes(range(64)), "shape": [8, 8], "image": image_case("PNG")[0]}
CASES = {
    "samples": (b"file;patient;kind\na.jpg;1;x\nb;2;y\n", samples_table),
    "cd-hit": (b">Cluster 0\n0\t9aa, >1abcA... *\n1\t8aa, >2xyzB... at 90%\n", clusters),
    "mmseqs": (b"1abcA\t1abcA\n1abcA\t2xyzB\n", clusters),
    "a record": (encode_example(RECORD), anyones_record),
    "records": (FRAMES, lambda path: build_index(path, ReadLimits(), with_locations=True)),
    "gzip": (gzip.compress(FRAMES, mtime=0), lambda path: build_index(path, ReadLimits())),
    "names": (b"1abcA\n# note\n2xyz_B\n", lambda path: read_names(path, PROTEINS)),
    "fasta": (b">a\nACDEF\nGHIK\n", lambda path: read_sequence(path, PROTEINS)),
    "matrix": (
        b"H E C\n0.1 0.2 0.7\n1e-1 0 .9\n",
        lambda path: read_ss3(path, "AC", PROTEINS),
    ),
    "ss2": (
        b"# PSIPRED\n\n1 A C 0.9 0.0 0.1\n2 C H 0.1 0.8 0.1\n",
        lambda path: read_ss3(path, "AC", PROTEINS),
    ),
    "rr": (
        b"PFRMAT RR\nMODEL 1\nACDE\n1 3 0 8 0.5\n2 4 0 8 .1\nEND\n",
        lambda path: read_contact_map(path, "ACDE", PROTEINS),
    ),
    "labels": (b"file,kind,age\na.png,cat,1.5\nb.png,dog,2\n", label_table),
    "parameters": (b"orientation,width,amplitude,wavelength\n1,2,3,4\n5,6,7,8\n", parameters),
    "gslib": (
        b"2 2 1\n2\na\nb\n0 1\n1 2\n2 0\n0 0\n",
        lambda path: read_gslib(path, FaciesConfig(models="m", output_dir=".")),
    ),
    "npy": (
        written(lambda file: np.save(file, np.ones((2, 4, 4)))),
        lambda path: list(Stack.open(path).slabs()),
    ),
    **{
        f"index {kind}": (bytes(encode_index(Index(np.array([0, 20, 50])), kind)), read_index)
        for kind in ("slideflow", "npy", "dali")
    },
    **{kind: image_case(kind) for kind in ("PNG", "JPEG", "TIFF", "GIF", "BMP", "PPM")},
}


def fuzz(data, read, path, share=1):
    path.write_bytes(data)
    read(str(path))
    rng, refused = random.Random(0), 0
    for _ in range(int(ROUNDS * share)):
        path.write_bytes(damaged := mutated(data, rng))
        try:
            read(str(path))
        except RecordmillError:
            refused += 1
        except Exception as error:
            raise AssertionError(f"{error!r} on {damaged[:300]}") from error
    assert refused


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
def test_parsers(case, tmp_path):
    fuzz(*CASES[case], tmp_path / "file")


@pytest.mark.parametrize(
    ("case", "old", "new"),
    [
        ("index npy", b"'shape'", b"(('shape"),
        ("index slideflow", b"-\x03-\x00\x00\x00\x00", b"-\x03-\x00\x00\x00\x63"),
    ],
)
def test_rare_findings(case, old, new, tmp_path):
    data, read = CASES[case]
    (tmp_path / "file").write_bytes(data.replace(old, new))
    with pytest.raises(RecordmillError):
        read(str(tmp_path / "file"))


@pytest.mark.filterwarnings("ignore")
def test_structures(tmp_path):
    write_protein(tmp_path, "a_A", 20, seed=0)
    sequence = (tmp_path / "fasta/a_A.fasta").read_text().split()[1]
    data = (tmp_path / "pdb/a_A.pdb").read_bytes()
    fuzz(data, lambda path: protein_labels(path, sequence, "A"), tmp_path / "file")
    (tmp_path / "file").write_bytes(data.replace(b"  CB ", b" \xffCB ", 1))
    clean = protein_labels(tmp_path / "pdb/a_A.pdb", sequence, "A")
    assert clean.observed.strip("-")
    assert protein_labels(tmp_path / "file", sequence, "A").observed == clean.observed


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("viewer", WRITERS)
def test_regions(viewer, tmp_path):
    suffix, write = WRITERS[viewer]
    fuzz(
        write([NEST, STROMA]).encode(), lambda path: read_regions(path, 1), tmp_path / f"a{suffix}"
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("suffix", "save"), [(".npy", np.save), (".npz", np.savez_compressed)])
def test_contact_arrays(suffix, save, tmp_path):
    data = written(lambda file: save(file, np.eye(4)))
    fuzz(data, lambda path: read_contact_map(path, "ACDE", PROTEINS), tmp_path / f"a{suffix}")


HEADERS = {
    **dict.fromkeys(["npy", "nii", "nii.gz", "mrc", "imagej", "ome-tiff", "bigtiff"], ""),
    "zarr2": ".zarray",
    "sharded": "zarr.json",
    "ome-zarr2": ".zattrs",
    "ome-zarr3": "zarr.json",
    "n5": "attributes.json",
    "precomputed": "info",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", HEADERS)
def test_arrays(form, tmp_path):
    def read(_):
        array = open_array(saved, {"n5": "xyz", "precomputed": None}.get(form, "zyx"))
        array.read([0] * len(array.shape), [min(side, 4) for side in array.shape])

    saved = SAVERS[form](tmp_path / "volume", np.arange(60, dtype="u2").reshape(2, 5, 6))
    header = Path(saved, HEADERS[form])
    fuzz(header.read_bytes(), read, header)


@pytest.mark.parametrize("pages", [1, 2, 150])
def test_tiff_pages_that_go_round(pages, tmp_path):
    path = SAVERS["pillow-tiff"](tmp_path / "a", np.zeros((pages, 4, 4), np.uint8))
    with tifffile.TiffFile(path) as tiff:
        link, target = tiff.pages.next_page_offset, tiff.pages[pages * 3 // 4].offset
    data = bytearray(Path(path).read_bytes())
    data[link : link + 4] = target.to_bytes(4, "little")
    Path(path).write_bytes(data)
    for read in (lambda: open_array(path, "zyx"), lambda: open_picture("a", bytes(data), 99)):
        with pytest.raises(RecordmillError, match="leads back"):
            read()
