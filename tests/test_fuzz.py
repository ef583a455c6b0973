"""Damaged files give a result or one of our own errors, from every parser that we wrote."""

import gzip
import io
import os
import random

import numpy as np
import pytest
from PIL import Image

from benchmarks.made_up import make_tiles
from recordmill import FaciesConfig, ProteinsConfig, PyramidsConfig, RecordmillError, protein_labels
from recordmill.formats.images import open_picture
from recordmill.formats.regions import read_regions
from recordmill.formats.stacks import Stack
from recordmill.formats.tfrecord.framing import frame_records
from recordmill.formats.tfrecord.index import Index, build_index
from recordmill.formats.tfrecord.index_files import encode_index, read_index
from recordmill.jobs.facies.gslib import read_gslib
from recordmill.jobs.facies.labels import facies_labels
from recordmill.jobs.proteins.contact_maps import read_contact_map
from recordmill.jobs.proteins.demo import write_protein
from recordmill.jobs.proteins.files import read_names
from recordmill.jobs.proteins.sequences import read_sequence
from recordmill.jobs.proteins.ss3 import read_ss3
from recordmill.jobs.pyramids.labels import from_table
from recordmill.jobs.pyramids.prepare import picture_planes
from recordmill.schemas.reading import ReadLimits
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


CASES = {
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


def fuzz(data, read, path):
    path.write_bytes(data)
    read(str(path))
    rng, refused = random.Random(0), 0
    for _ in range(ROUNDS):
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
