"""Slides with regions, filters, a cap, and splits by patient."""

import json
import re
import shutil

import numpy as np
import openslide
import pydicom
import pytest
import tifffile
from scipy import ndimage

from recordmill import RecordmillError, RecordReader, Tile
from recordmill.formats.slide import Slide
from recordmill.jobs.made_up_cells import make_cells
from recordmill.jobs.tiles.demo import write_cohort, write_slide
from tests import slide_files
from tests.helpers import REAL_DATA, ROOT, changed, flip, needs_real_data, read_payloads, snapshot
from tests.slide_files import NEST, REGIONS, STROMA, TUMOR, WRITERS, feature, is_inside, qupath

PLAIN = ["tiles", "--slides=in", "--tile_px=64", "--tile_um=32", "--output_dir=out", "--json"]
TILES = [*PLAIN, "--roi_dir=rois", "--grayspace_fraction=1"]
CENTRES = [(x, y) for y in range(32, 1280, 64) for x in range(32, 2816, 64)]
COHORT = [
    *changed(*PLAIN, "--slides=c/slides", "--tile_px=32", "--tile_um=16"),
    *("--roi_dir=c/regions", "--samples=c/patients.csv", "--group_column=patient"),
    *("--train_size=0.5", "--validation_size=0.25"),
]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    write_slide((folder := tmp_path_factory.mktemp("slides")) / "a.tif", 2816, 1280)
    write_cohort(folder / "c", 8, 400, 300)
    return folder


@pytest.fixture
def rois(originals, tmp_path):
    for name in ("in", "rois"):
        (tmp_path / name).mkdir()
    shutil.copy(originals / "a.tif", tmp_path / "in")
    (path := tmp_path / "rois/a.geojson").write_text(qupath(REGIONS))
    return path


@pytest.fixture
def cohort(originals, tmp_path):
    return shutil.copytree(originals / "c", tmp_path / "c")


def records(path="out/a.tfrecords"):
    """By their centre, as protobuf and TensorFlow's framing give them."""
    import tensorflow as tf

    found = {}
    for payload in read_payloads([path], ""):
        features = tf.train.Example.FromString(payload).features.feature
        values = {
            name: getattr(each, each.WhichOneof("kind")).value[0] for name, each in features.items()
        }
        found[values["loc_x"], values["loc_y"]] = values
    return found


def inside(*regions):
    return {at for at in CENTRES if any(is_inside(*at, rings) for _, rings in regions)}


def notes(summary):
    return " ".join(summary["details"]["notes"])


def splits():
    found = {}
    for split in ("train", "val", "test"):
        paths = RecordReader("out", split=split).paths
        found |= {path.rpartition("/")[2].removesuffix(".tfrecords"): split for path in paths}
    return found


@pytest.mark.parametrize("viewer", WRITERS)
def test_each_viewers_regions_give_the_tiles_inside(viewer, rois, cli):
    suffix, write = WRITERS[viewer]
    rois.unlink()
    rois.with_name(f"a{suffix}").write_bytes(write(REGIONS).encode())
    cli(*TILES, "--roi_label")
    expected = {at: label.encode() for label, rings in REGIONS for at in inside((label, rings))}
    assert {at: each["roi_label"] for at, each in records().items()} == expected
    assert len(set(expected.values())) == 3
    assert (864, 672) not in expected


@pytest.mark.slow
def test_outside_classes_and_artifacts(rois, cli):
    def cut(*flags):
        cli(*TILES, *flags)
        return records()

    assert cut("--roi_method=outside").keys() == set(CENTRES) - inside(*REGIONS)
    assert cut("--roi_method=ignore").keys() == set(CENTRES)
    assert cut("--artifact_labels=necrosis").keys() == inside(TUMOR, STROMA) - inside(NEST)
    chosen = cut("--roi_classes=stroma,NECROSIS", "--roi_label")
    assert {at: each["roi_label/id"] for at, each in chosen.items()} == (
        dict.fromkeys(inside(STROMA), 0) | dict.fromkeys(inside(NEST), 1)
    )
    assert RecordReader("out", decode="schema")[0]["roi_label"] in ("stroma", "NECROSIS")
    assert Tile.parse(RecordReader("out")[0])["image"].shape == (64, 64, 3)
    assert "class tumour. They have Necrosis, Stroma" in notes(
        cli(*TILES, "--roi_classes=stroma,tumour").json
    )
    assert (
        "no region of the class tumour, only of"
        in cli(*TILES[:5], *TILES[6:], "--roi_classes=tumour", expect=1).err
    )


@pytest.mark.parametrize(("least", "columns"), [("0.25", 4), ("50%", 3), ("1", 2)])
def test_a_least_share_of_the_tile(least, columns, rois, cli):
    """The box has a quarter of the first column, two whole ones, and half of the fourth."""
    rois.write_text(qupath([("", [[(48, 64), (224, 64), (224, 192), (48, 192)]])]))
    cli(*TILES, f"--roi_filter_method={least}", "--roi_label")
    xs = [96, 160, 224, 32][:columns]
    assert {at: each["roi_label"] for at, each in records().items()} == {
        (x, y): b"Unclassified" for x in xs for y in (96, 160)
    }


def test_random_outlines_hold_what_a_ray_says(rois, cli):
    rng = np.random.default_rng(0)
    regions = []
    for centre in rng.uniform(0, 1, (12, 2)) * (2816, 1280):
        turn = np.linspace(0, 2 * np.pi, 9, endpoint=False)
        ring = centre + rng.uniform(40, 400, (9, 1)) * np.c_[np.cos(turn), np.sin(turn)]
        regions.append(("", [ring.tolist()]))
    regions.append(("", [[(0.5, 0.25), (600.5, 600.25), (600.5, 0.25), (0.5, 600.25)]]))
    rois.write_text(qupath(regions))
    cli(*TILES)
    assert records().keys() == inside(*regions)


def test_spellings_that_differ_are_named(cohort, cli):
    path = cohort / "regions/case1.geojson"
    path.write_text(path.read_text().replace("Tumor", "tumor"))
    for name in ("slides/case0.tif", "regions/case0.geojson"):
        (cohort / name).rename(cohort / name.replace("case0", "Müller"))
    table = cohort / "patients.csv"
    table.write_bytes(table.read_text().replace("case0", "Müller").encode("cp1252"))
    summary = cli(*COHORT, "--roi_label", "--max_rejects=1").json
    assert "Save it as UTF-8" in summary["rejects"][0]["remedy"]
    assert "a label of its own: Tumor, tumor" in notes(summary)


def test_qupath_counts_from_the_scanned_area(rois, cli, monkeypatch):
    def with_bounds(slide, *arguments, start=Slide.__init__, **options):
        start(slide, *arguments, **options)
        slide.origin = (128, 64)

    monkeypatch.setattr(Slide, "__init__", with_bounds)
    rois.write_text(qupath([NEST]))
    cli(*TILES)
    assert records().keys() == {(x + 128, y + 64) for x, y in inside(NEST)}


def test_only_the_regions_are_read(rois, cli, monkeypatch):
    levels, read_level = [], Slide.read_level
    monkeypatch.setattr(
        Slide, "read_level", lambda *given: levels.append(given[3]) or read_level(*given)
    )
    rois.write_text(qupath([NEST]))
    assert cli(*TILES).json["records"] == levels.count(0) == len(inside(NEST))
    assert cli(*TILES, "--plan", "--force").json["records"] == len(inside(NEST))


def test_what_does_not_fit_is_named(rois, cli, tmp_path):
    shutil.copy(tmp_path / "in/a.tif", tmp_path / "in/bare.tif")
    rois.with_name("lost.geojson").write_text(qupath(REGIONS))
    far = feature("Tumor", [[(2800, 0), (9900, 0), (9900, 900)]])
    point = {"type": "Feature", "geometry": {"type": "Point", "coordinates": [5, 5]}}
    rois.write_text(qupath([NEST], far, point, feature("Tumor", STROMA[1], "cell")))
    summary = cli(*TILES, "--max_rejects=1").json
    assert "has no bare.geojson" in summary["rejects"][0]["reason"]
    for words in ("without a slide: lost.geojson", "a.tif (feature 2)", "(feature 3)", "Cells"):
        assert words in notes(summary)
    assert records().keys() == inside(NEST)
    assert "no file of regions: bare.tif" in notes(cli(*TILES, "--roi_method=auto").json)
    assert records("out/bare.tfrecords").keys() == set(CENTRES)


@pytest.mark.parametrize(
    ("suffix", "text", "cause"),
    [
        (".geojson", qupath(REGIONS)[:200], "cannot be read as GeoJSON"),
        (".geojson", '{"name": 1}', "'type' is missing"),
        (".geojson", qupath([]), "no region with an area"),
        (".geojson", qupath([NEST]).replace("400.5", "NaN", 1), "cannot be read as GeoJSON"),
        (".geojson", qupath([("", [[(9e3, 0), (9e3, 9), (1e4, 9)]])]), "all of its regions"),
        (".geojson", qupath([NEST, ("", [[(9e3, 0), (9e3, 9), (1e4, 9)]])]), "(feature 2) lie off"),
        (".geojson", qupath([("Ignore*", NEST[1])]), "mark what to leave out"),
        (".geojson", qupath([("", [[(1, 1), (9, 1), (9, 9)]])]), "regions leave no tile"),
        (".csv", "x,y\n1,2\n", "lacks the headings"),
        (".csv", "ROI_Name,X_base,Y_base\na,1,two\n", "line 2, column 3 is 'two'"),
        (".csv", "ROI_Name,label,X_base,Y_base\na,b,1,2\na,B,3,4\n", "line 3 has no ROI_Name, or"),
        (".xml", "<svg/>", "neither ASAP's nor ImageScope's"),
        (".xml", "<Annotations>", "cannot be read as XML"),
        (".xml", '<!DOCTYPE a [<!ENTITY b "c">]><Annotations/>', "defines XML entities"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_regions_are_rejects(suffix, text, cause, rois, cli):
    rois.unlink()
    rois.with_suffix(suffix).write_text(text)
    assert cause in " ".join(cli(*TILES[:5], *TILES[6:], expect=1).err.split())


def labels_by_centre(cli, *flags):
    cli(*TILES, "--roi_label", *flags)
    return {at: each["roi_label"].decode() for at, each in records().items()}


def test_qupaths_ignored_classes_are_cut_out_and_region_only_frames(rois, cli):
    frame = "Region*", [[(0.5, 0.5), (2815.5, 0.5), (2815.5, 1279.5), (0.5, 1279.5)]]
    rois.write_text(qupath([frame, TUMOR, ("Ignore*", NEST[1]), ("Tumor: Fold*", STROMA[1])]))
    tumour = dict.fromkeys(inside(TUMOR) - inside(NEST), "Tumor")
    assert labels_by_centre(cli) == labels_by_centre(cli, "--roi_classes=Tumor") == tumour
    assert labels_by_centre(cli, "--roi_classes=Ignore*").keys() == inside(NEST)
    rois.write_text(qupath([frame, ("Ignore*", NEST[1])]))
    assert labels_by_centre(cli) == dict.fromkeys(set(CENTRES) - inside(NEST), "Region*")


def test_tma_cores_count_without_annotations_and_missing_ones_never(rois, cli):
    present, missing = feature("", TUMOR[1], "tmaCore"), feature("Tumor", STROMA[1], "tmaCore")
    present["properties"]["isMissing"], missing["properties"]["isMissing"] = False, True
    rois.write_text(qupath([], present, missing))
    assert labels_by_centre(cli) == dict.fromkeys(inside(TUMOR), "Unclassified")
    present["properties"]["childObjects"] = [feature(*NEST), feature(*TUMOR, "cell")]
    root = {"objectType": "root", "childObjects": [present, missing]}
    rois.write_text(qupath([], {"type": "Feature", "geometry": {}, "properties": root}))
    assert labels_by_centre(cli) == dict.fromkeys(inside(NEST), "Necrosis")


def test_a_flag_for_a_class_takes_in_those_derived_from_it(rois, cli):
    rois.write_text(qupath([("Tumor: Positive", TUMOR[1]), ("Pen: Blue", NEST[1]), STROMA]))
    found = labels_by_centre(cli, "--roi_classes=tumor", "--artifact_labels=Pen")
    assert found == dict.fromkeys(inside(TUMOR) - inside(NEST), "tumor")


@pytest.mark.slow
def test_a_cap_is_seeded_nested_and_reads_little(rois, cli, monkeypatch):
    def cut(*flags):
        cli(*PLAIN, *flags)
        return records()

    every, levels, read_level = cut(), [], Slide.read_level
    monkeypatch.setattr(
        Slide, "read_level", lambda *given: levels.append(given[3]) or read_level(*given)
    )
    few = cut("--tiles_per_slide=20")
    assert len(few) == 20 <= levels.count(0) < 30
    assert few.items() <= cut("--tiles_per_slide=50").items() <= every.items()
    assert few == cut("--tiles_per_slide=20", "--no-shuffle")
    assert few != cut("--tiles_per_slide=20", "--seed=1")
    assert cut("--tiles_per_slide=1e4") == every


def test_otsu_drops_glass_and_blur_drops_what_is_out_of_focus(cli, tmp_path):
    """From the left: sharp tissue, blurred tissue and tinted glass, each four tiles wide."""
    rng = np.random.default_rng(0)
    grain = rng.uniform(0.5, 1, (128, 192, 1)).repeat(4, 0).repeat(4, 1)
    pixels = grain * (220, 120, 200)
    pixels[:, 256:] = ndimage.gaussian_filter(pixels[:, 256:], (12, 12, 0))
    pixels[:, 512:] = grain[:, 512:] * (245, 228, 240)
    (tmp_path / "in").mkdir()
    tifffile.imwrite(tmp_path / "in/a.tif", pixels.astype(np.uint8), tile=(256, 256))
    thirds = {None: {0, 1, 2}, "otsu": {0, 1}, "blur": {0, 2}, "both": {0}}
    for qc, kept in thirds.items():
        summary = cli(*PLAIN, "--mpp=0.5", *[f"--qc={qc}"] * bool(qc)).json
        assert {x // 256 for x, _ in records()} == kept
        # The sharp edge of the third next to it reaches a little into the blurred one.
        assert summary["records"] == 32 * len(kept)
    (rows,) = summary["details"]["tables"].values()
    assert {row["fate"]: row["positions"] for row in rows} == dict.fromkeys(
        ["kept", "glass by Otsu", "blurred"], 32
    )


def test_no_patient_is_in_two_splits(cohort, cli, tmp_path):
    command = [*COHORT, "--stratify_column=diagnosis", "--keep_columns=patient,diagnosis"]
    planned, summary = cli(*command, "--plan").json, cli(*command).json
    found = splits()
    assert sorted(found.values()) == ["test"] * 2 + ["train"] * 4 + ["val"] * 2
    assert all(found[f"case{at}"] == found[f"case{at + 1}"] for at in range(0, 8, 2))
    assert planned["splits"]["train"] == {"inputs": 4}
    for split, counts in summary["splits"].items():
        tiles = list(RecordReader("out", split=split, decode="schema"))
        assert len(tiles) == counts["records"]
        for tile in tiles:
            patient = int(tile["slide"][-1]) // 2
            assert (tile["patient"], tile["diagnosis/id"]) == (f"P{patient}", patient % 2)
    assert json.loads((tmp_path / "out/manifest.json").read_text()).keys() == {
        f"{name}.tfrecords" for name in found
    }
    again = cli(*command).json
    assert (again["status"], again["splits"]) == ("up to date", summary["splits"])
    assert f"P3,{found['case7']}" in cli("inputs", "out").out.replace('"', "")
    cli("verify", "out")
    flip(tmp_path / "out/.recordmill/tiles.catalogue.jsonl.gz", 40)
    assert "tiles.catalogue" in cli("verify", "out", expect=1).out
    assert "cannot be kept" in cli(*command, expect=1).out
    cli(*command, "--split_mode=exact")
    assert splits() == found


def test_new_splits_cut_nothing_and_an_edit_cuts_one_slide(cohort, cli):
    cli(*COHORT)
    before = splits()
    summary = cli(*changed(*COHORT, "--train_size=0.25"), "--split_mode=exact").json
    assert (summary["changes"]["reused"], summary["changes"]["changed"]) == (8, 0)
    assert summary["changes"]["moved"] == sum(before[name] != splits()[name] for name in before) > 0
    (cohort / "regions/case3.geojson").write_text(qupath([("", [[(0, 0), (400, 0), (0, 300)]])]))
    table = cohort / "patients.csv"
    table.write_text(table.read_text().replace("case5,P2,benign,", "case5,P2,benign,0.25"))
    changes = cli(*COHORT, "--mpp_column=mpp", "--split_mode=exact").json["changes"]
    assert (changes["changed"], changes["reused"]) == (2, 6)
    assert {x % 64 for x, _ in records("out/case5.tfrecords")} == {32}
    table.write_text(table.read_text().replace("0.25", "40x"))
    assert "its mpp on line 7" in cli(*COHORT, "--mpp_column=mpp", "--max_rejects=1").out
    assert "case5" not in splits()


def test_splits_are_kept_and_frozen(cohort, cli, tmp_path):
    (cohort / "slides/case7.tif").rename(tmp_path / "case7.tif")
    cli(*COHORT, "--freeze=test")
    before = splits()
    leaving = next(name for name, split in before.items() if split == "train")
    (cohort / f"slides/{leaving}.tif").rename(tmp_path / "away.tif")
    (tmp_path / "case7.tif").rename(cohort / "slides/case7.tif")
    assert leaving in notes(cli(*COHORT).json)
    assert splits() == {name: before[name] for name in before.keys() - {leaving}} | {
        "case7": before["case6"]
    }
    (tmp_path / "away.tif").rename(cohort / f"slides/{leaving}.tif")
    cli(*COHORT, "--freeze=test")
    assert splits() == before | {"case7": before["case6"]}
    frozen, files = (
        next(name for name in before if before[name] == "test"),
        snapshot(tmp_path / "out"),
    )
    (cohort / f"regions/{frozen}.geojson").write_text(qupath([NEST]))
    assert "frozen split would change" in cli(*COHORT, "--freeze=test", expect=1).out
    assert snapshot(tmp_path / "out") == files


def test_splits_are_not_dropped_unasked_and_folds_work(cohort, cli):
    cli(*COHORT[:7])
    with pytest.raises(RecordmillError, match=r"has no split train\. It has none"):
        RecordReader("out", split="train")
    cli(*COHORT[:9], "--folds=4")
    assert "--split_mode exact" in cli(*COHORT[:7], expect=2).out
    folds = [RecordReader("out", folds=[number]).paths for number in range(4)]
    assert sorted(folds) == np.reshape(RecordReader("out").paths, (4, 2)).tolist()
    assert cli(*COHORT[:7], "--split_mode=exact").json["splits"] == {}
    assert "no splits to steer" in cli(*COHORT[:9], expect=2).out


@pytest.mark.parametrize("fixture", ["v1/tiles", "v2/tiles", "v2/cohort"])
def test_a_folder_with_receipts_becomes_version_1(fixture, cohort, cli, tmp_path):
    out = shutil.copytree(ROOT / "tests/fixtures" / fixture, tmp_path / "out")
    before = {path.name: path.read_bytes() for path in out.iterdir() if path.is_file()}
    assert [each["version"] for each in cli("versions", "out", "--json").json] == [1]
    command = changed(*COHORT[:6], "--slides=c/slides")
    if fixture == "v2/cohort":
        command += ["--train_size=0.5", "--validation_size=0.25"]
    else:
        (cohort / "slides/case0.tif").rename(cohort / "slides/s.tif")
    assert cli(*command).json["dataset_version"] == 2
    if fixture == "v2/cohort":
        assert splits().items() >= {"case0": "train", "case1": "test"}.items()
    assert not list(out.rglob("*.receipt.json"))
    cli("verify", "out")
    cli("checkout", "out", "1", "--to=old")
    assert {name: (tmp_path / "old" / name).read_bytes() for name in before} == before
    cli("verify", "old")


def test_the_split_may_come_from_the_folders(cohort, cli):
    for number, path in enumerate(sorted((cohort / "slides").iterdir())):
        (folder := path.parent / ("train", "val", "test")[number % 3]).mkdir(exist_ok=True)
        path.rename(folder / path.name)
    cli(*COHORT[:7], "--split_by=^[^/]+")
    assert splits() == {f"case{at}": ("train", "val", "test")[at % 3] for at in range(8)}


@pytest.mark.slow
def test_dicom_slides_are_found_once_each(cli, tmp_path):
    pixels = make_cells(512, 640, 0)[0]
    slide_files.write_dicom_slide(tmp_path / "in/patient.1", pixels)
    for prefix in ("a", "b"):
        slide_files.write_dicom_slide(tmp_path / "in/both", pixels, prefix)
    command = [*PLAIN, "--grayspace_fraction=1", "--img_format=png"]
    assert cli(*command).json["inputs"] == 3
    names = sorted(path.stem for path in tmp_path.glob("out/*.tfrecords"))
    assert names == ["alevel1", "blevel1", "patient.1"]
    tile = Tile.parse(RecordReader("out/patient.1.tfrecords")[0])
    x, y = int(tile["loc_x"]) - 32, int(tile["loc_y"]) - 32
    assert tile["slide"] == b"patient.1"
    assert abs(tile["image"].numpy().astype(int) - pixels[y : y + 64, x : x + 64]).mean() < 4
    cli(*(named := changed(*command, "--slides=in/patient.1/level4.dcm", "--output_dir=one")))
    with open(tmp_path / "in/patient.1/level1.dcm", "ab") as file:
        file.write(bytes(8))
    assert cli(*named).json["changes"]["changed"] == 1
    assert len(RecordReader("one/level4.tfrecords")) == 80
    image = pydicom.dcmread(tmp_path / "in/both/alevel4.dcm")
    image.SOPClassUID, image.SeriesInstanceUID = pydicom.uid.CTImageStorage, "1.2.3"
    image.file_meta.MediaStorageSOPClassUID = image.SOPClassUID
    image.save_as(tmp_path / "slice.dcm")
    (tmp_path / "bare.dcm").write_bytes((tmp_path / "slice.dcm").read_bytes()[132:])
    shutil.copy(tmp_path / "slice.dcm", tmp_path / "IM0001")
    for name in ("slice.dcm", "bare.dcm", "IM0001"):
        said = cli(*changed(*command, f"--slides={name}", "--output_dir=ct"), expect=1).out
        assert "DICOM" in said
        assert "damaged" not in said
    (tmp_path / "in/both/cut.dcm").write_bytes(b"DICM")
    assert "not DICOM, or is damaged" in cli(*command, "--max_rejects=1").out


def test_the_report_has_a_row_per_slide_with_outliers_first(cohort, cli, tmp_path):
    small = [("<b>", [[(90, 70), (130, 70), (130, 100), (90, 100)]])]
    (cohort / "regions/case5.geojson").write_text(qupath(small))
    cli(*COHORT, "--qc=otsu")
    cli("report", "out", "--output=page.html")
    table = (tmp_path / "page.html").read_text().partition("<h2>Slides</h2>")[2]
    headings, *rows = re.findall("<tr>(.*?)</tr>", table.partition("</table>")[0], re.S)
    cells = [re.findall("<td.*?>(.*?)</td>", row) for row in rows]
    assert "left out by regions" in headings
    assert (cells[0][1], cells[0][-1], len(cells)) == ("case5", "Few tiles.", 8)
    for picture, name, split, kept, *dropped, _ in cells:
        assert "data:image/jpeg" in picture
        assert (split, int(kept)) == (splits()[name], len(records(f"out/{name}.tfrecords")))
        assert int(kept) + sum(map(int, dropped)) == 12 * 9


@pytest.mark.slow
@needs_real_data
def test_a_cohort_of_the_real_slides(cli, tmp_path):
    for name in ("in", "rois"):
        (tmp_path / name).mkdir()
    sources, rows, expected = sorted(REAL_DATA.glob("slides/*.[sn][vd]*")), [], {}
    for number, (suffix, write) in enumerate(WRITERS.values()):
        source = sources[number % 2]
        path = tmp_path / f"in/S{number}{source.suffix}"
        # Identical slides would share a split.
        path.write_bytes(source.read_bytes() + bytes([number]))
        width, height = (slide := openslide.OpenSlide(path)).dimensions
        scale = width / 2816 - number / 100, height / 1280
        regions = [
            (label, [(np.array(r) * scale).tolist() for r in rings]) for label, rings in REGIONS
        ]
        (tmp_path / f"rois/S{number}{suffix}").write_bytes(write(regions).encode())
        mpp = float(slide.properties["openslide.mpp-x"])
        rows.append(f"S{number};patient {number // 2};{str(mpp).replace('.', ',')}")
        span = int(64 / mpp)
        centres = np.ndindex(width // span, height // span)
        expected[f"S{number}"] = {
            at
            for at in ((span * x + span // 2, span * y + span // 2) for x, y in centres)
            if any(is_inside(*at, rings) for _, rings in regions)
        }
    (tmp_path / "patients.csv").write_text("\r\n".join(["Cohort;;", "Slide;Patient;MPP", *rows]))
    table = ["--samples=patients.csv", "--group_column=patient", "--mpp_column=mpp"]
    cli(*changed(*TILES, "--tile_um=64"), *table, "--train_size=0.34", "--validation_size=0.33")
    found = splits()
    assert {name: set(records(f"out/{name}.tfrecords")) for name in found} == expected
    assert min(map(len, expected.values())) > 50
    assert len({(int(name[1]) // 2, split) for name, split in found.items()}) == 3
