"""`patches` on CT and MR: exports, space, values, and the way back."""

import gzip
import itertools
import json
import re
import shlex
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

import recordmill
from recordmill.formats.arrays import resampled
from recordmill.formats.arrays.resampling import Resampling
from recordmill.formats.boxes import Box
from recordmill.jobs.patches import stitching
from recordmill.jobs.patches.spacings import auto_spacing
from tests import nnunet_way, scan_files as scans
from tests.helpers import REAL_DATA, ROOT, needs_real_data
from tests.scan_files import blobs, save, save_case, slices
from tests.test_manual import examples
from tests.test_patches import reason, records

RATIOS = "--train_size=0.5", "--validation_size=0.25"
TASK = "--image_dir=task", "--patch_size=8,16,16"
EXPORT = "--image_dir=export", "--patch_size=8,32,32"


@pytest.fixture(scope="module")
def one_export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    return folder, scans.write_export(folder)


@pytest.fixture
def export(one_export, tmp_path):
    shutil.copytree(one_export[0], tmp_path / "export")
    return one_export[1]


def table(summary, name):
    return summary["details"]["tables"][name]


def notes(summary):
    return " ".join(summary["details"]["notes"])


def reader_of(out="out", split=None):
    return recordmill.RecordReader(out, decode="schema", split=split)


def stitched(feature, out="out", split=None):
    reader = reader_of(out, split)
    return dict(recordmill.stitch(reader, (each[feature][..., 0] for each in reader)))


def assembled(feature, shape):
    whole = np.full(shape, np.nan)
    for each in reader_of():
        box = tuple(map(slice, each["origin"], each["origin"] + each[feature].shape[:3]))
        before, values = whole[box], each[feature][..., 0]
        # Patches that overlap agree to the last bit.
        assert (np.isnan(before) | (before == values)).all()
        whole[box] = values
    return whole


def dice(one, other):
    return 2 * (one & other).sum() / (one.sum() + other.sum())


@pytest.mark.slow
def test_an_export_needs_no_flag_and_gives_nothing_away(patches, export, cli):
    summary = patches(*EXPORT, *RATIOS)
    assert [row["name"].lower() for row in table(summary, "segments")] == ["liver", "tumour"]
    by_split = {split: records(split) for split in ("train", "val", "test")}
    masks = {image.tobytes(): mask for image, mask in export.values()}
    for each in itertools.chain(*by_split.values()):
        assert np.array_equal(each["mask"][..., 0], masks.pop(each["image"].tobytes()))
    assert not masks
    patients = [{each["name"].split(b"/")[0] for each in own} for own in by_split.values()]
    assert list(map(len, patients)) == [2, 1, 1]
    assert len(set.union(*patients)) == 4

    cli("report", "out", "--output=out/report.html")
    for path in filter(Path.is_file, Path("out").rglob("*")):
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        for secret in "MRN-47", "Phantom", "20190817", "19610203", "ACC99", "1.2.826.0", "Abdomen":
            assert secret.encode() not in data, path
    page = Path("out/report.html").read_text()
    assert len(re.findall(r"<figcaption>patient-\S+: z = \d", page)) == 8
    assert "<h2>Spacings</h2>" in page
    assert "<h2>Intensities</h2>" in page
    assert patches(*EXPORT, *RATIOS)["status"] == "up to date"


@pytest.mark.slow
def test_the_plan_lists_what_is_taken_and_what_is_left_out(patches, export):
    save(slices(scans.body((8, 32, 32)), Modality="PT", patient="MRN-4710"), "export/pet")
    rows = table(patches(*EXPORT, "--plan"), "series")
    statuses = [row["status"] for row in rows]
    assert [statuses.count(each) for each in ("taken", "left out: a localiser")] == [8, 8]
    assert sum("report" in each for each in statuses) == 8
    assert sum("without a mask" in each for each in statuses) == 1
    assert {row["description"] for row in rows if row["status"] == "taken"} == {"Abdomen venous"}
    assert "--series CT" in patches(*EXPORT, "--no-masks", expect=1)["error"]
    assert patches(*EXPORT, "--no-masks", "--series=venous", "--plan")["records"] == 8
    assert patches(*EXPORT, "--no-masks", "--series=ct,pt", "--plan")["records"] == 9


@pytest.mark.slow
def test_faults_in_an_export_are_rejects(patches, export):
    image, mask = blobs((8, 32, 32), 99)
    stray = scans.segmentation(slices(image, patient="gone"), {"liver": mask > 0})
    save([stray], "export/stray")
    save(slices(image, patient="unlabelled"), "export/unlabelled")
    found = [each["reason"] for each in patches(*EXPORT, "--max_rejects=2")["rejects"]]
    assert "a series of another study" in found[0]
    assert found[1] == "the CT series 2 has no mask."


@pytest.mark.slow
def test_a_new_segment_gets_a_new_class(patches, export):
    patches(*EXPORT)
    image, mask = blobs((8, 32, 32), 99)
    series = slices(image, patient="new")
    save(
        [*series, scans.segmentation(series, {"Aorta": mask == 2, "LIVER": mask == 1})], "export/z"
    )
    names = [row["name"].lower() for row in table(patches(*EXPORT), "classes")]
    assert names == ["background", "liver", "tumour", "aorta"]
    (new,) = (each for each in records() if each["image"].tobytes() == image.tobytes())
    assert np.array_equal(new["mask"][..., 0], np.choose(mask, [0, 1, 3]))


@pytest.mark.slow
@pytest.mark.parametrize("key", ["MRN-471{}", "mrn-471{}"])
def test_a_table_names_patients(patches, export, key):
    rows = [f"{key.format(at)},{'north' if at % 2 else 'south'}" for at in range(5)]
    Path("sites.csv").write_text("\n".join(["id,site", *rows]))
    summary = patches(*EXPORT, "--samples=sites.csv", "--keep_columns=site")
    assert sorted(each["site"] for each in records()) == [b"north"] * 4 + [b"south"] * 4
    assert "471" not in notes(summary)


def test_nifti_masks_for_an_export(patches):
    Path("masks").mkdir()
    for at in range(2):
        save(slices(blobs((8, 32, 32), at)[0], patient=f"id{at}"), f"export/case{at}/ct")
        files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(f"export/case{at}/ct")
        mask = sitk.DICOMOrient(sitk.ReadImage(files) > 200, "SAR")
        sitk.WriteImage(mask, f"masks/case{at}.nii.gz")
        sitk.WriteImage(mask, f"export/case{at}/organ_seg.nrrd")
    for out, flag in ("a", "--mask_dir=masks"), ("b", "--mask_suffix=_seg.nrrd"):
        assert patches(*EXPORT, flag, out=out)["records"] == 2
        assert all(np.array_equal(e["mask"], e["image"] > 200) for e in reader_of(out))


@pytest.mark.slow
def test_overlaps_are_never_overwritten_in_silence(patches):
    image, mask = blobs((8, 32, 32))
    series = slices(image)
    save([*series, scans.segmentation(series, {"core": mask == 2, "organ": mask > 0})], "ct")
    flags = "--image=ct", "--patch_size=8,32,32"
    assert "'core' and 'organ' overlap" in reason(patches(*flags, expect=1))
    patches(*flags, "--overlaps=order", "--segments=organ,core")
    assert np.array_equal(records()[0]["mask"][..., 0], mask)
    drawn = "--patches_per_source=3", "--balance_classes", "--overlaps=channels"
    summary = patches(*flags, *drawn, out="both")
    assert np.array_equal(records(out="both")[0]["mask"], np.stack([mask == 2, mask > 0], -1))
    counts = [row["train voxels"] for row in table(summary, "classes")]
    assert counts == [3 * each.sum() for each in (mask == 0, mask == 2, mask > 0)]
    assert "no mask has a segment 'lung'" in str(patches(*flags, "--segments=lung", expect=2))


def test_the_mask_of_a_tilted_series_follows_it(patches):
    mask = blobs((8, 32, 32))[1] > 0
    positions = np.outer([0, 2, 4, 6, 9, 12, 15, 18], (0, 0, 1))
    series = slices(
        mask.astype("i2") * 100, directions=(1, 0, 0, 0, 0.94, -0.34), positions=positions
    )
    outline = [(3, [(2, 2), (2, 3), (3, 3)])]
    save([*series, scans.segmentation(series, {"organ": mask})], "ct")
    save([scans.structure_set(series, {"couch": outline})], "ct", "RT")
    flags = "--image=ct", "--patch_size=8,16,16", "--segments=organ"
    assert "gantry tilt" in reason(patches(*flags, expect=1))
    patches(*flags, "--spacing=1,1,1")
    ((image,), (found,)) = (stitched(each).values() for each in ("image", "mask"))
    assert dice(image > 50, found == 1) > 0.95


def test_a_decathlon_task_with_its_channels_in_one_file(patches):
    scans.write_task("task", 2)
    image, mask = blobs((8, 16, 16))
    for at in range(2):
        save_case("task", f"case_{at}", np.stack([image, image + at], -1), mask)
    save_case("task", "unlabelled", image, None, part="Ts")
    Path("task/imagesTr/._case_0.nii.gz").write_bytes(b"\0\5\26\7")
    path = Path("task/dataset.json")
    path.write_text(path.read_text().replace('"0": "MRI"', '"0": "T2", "1": "ADC"'))
    summary = patches(*TASK, "--channels=adc")
    assert [row["name"] for row in table(summary, "classes")] == ["background", "organ", "core"]
    assert {e["name"]: e["image"][0, 0, 0, 0] - image[0, 0, 0] for e in records()} == {
        b"case_0": 0,
        b"case_1": 1,
    }
    assert "1 cases of imagesTs" in notes(summary)
    path.write_text(path.read_text()[:-9])
    assert "not valid JSON" in reason(patches(*TASK, expect=1))


def test_an_nnunet_folder_with_its_folds(patches):
    root, cases = "nnUNet_raw/Dataset007", [f"c{at}" for at in range(5)]
    for at, name in enumerate(cases):
        image, mask = blobs((8, 16, 16), at)
        part = "Ts" if at == 4 else "Tr"
        save_case(root, name, None, mask, part=part)
        save_case(root, f"{name}_0000", image, None, part=part)
        save_case(root, f"{name}_0001", image + 1, None, orientation="LPI", part=part)
    labels = {"background": 0, "whole": [1, 2], "core": 2}
    description = {"channel_names": {"0": "T1", "1": "T2"}, "labels": labels}
    Path(root, "dataset.json").write_text(json.dumps(description))
    folds = [{"train": cases[:4][1 - at :: 2], "val": cases[:4][at::2]} for at in range(2)]
    splits = Path("nnUNet_preprocessed/Dataset007/splits_final.json")
    splits.parent.mkdir(parents=True)
    splits.write_text(json.dumps(folds))
    flags = f"--image_dir={root}", "--patch_size=8,16,16"
    assert [row["name"] for row in table(patches(*flags), "channels")] == ["T1", "T2"]
    for split, names in {"fold0": ["c0", "c2"], "fold1": ["c1", "c3"], "test": ["c4"]}.items():
        assert sorted(each["name"].decode() for each in records(split)) == names
    assert all((np.diff(each["image"]) == 1).all() for each in reader_of())
    patches(*flags, "--train_size=0.75", "--validation_size=0.25", out="own")
    assert [len(records(split, "own")) for split in ("train", "val", "test")] == [3, 1, 1]
    Path(root, "imagesTr/c1_0001.nii.gz").unlink()
    assert patches(*flags, expect=1)["rejects"][0]["path"].endswith("c1_0001.nii.gz")


@pytest.mark.slow
def test_48_orientations_there_and_back(patches):
    image, mask = blobs((8, 12, 16))
    for orientation in scans.ORIENTATIONS:
        save_case("task", orientation, image, mask, (2, 1.5, 1), orientation)
    patches("--image_dir=task", "--patch_size=8,8,8", "--orientation=RAS")
    to_zyx = scans.nifti(image, (2, 1.5, 1)).affine[:, [2, 1, 0, 3]]
    for each in records():
        box = tuple(map(slice, each["origin"], each["origin"] + 8))
        assert np.array_equal(each["image"][..., 0], image[box])
        expected = to_zyx @ (*each["origin"] + (1, 2, 3), 1)
        assert each["affine"] @ (1, 2, 3, 1) == pytest.approx(expected)
    reader = reader_of()
    for name, volume in stitched("mask").items():
        recordmill.save_nifti(volume, "back.nii.gz", reader, name)
        ours, theirs = map(nibabel.load, ("back.nii.gz", f"task/labelsTr/{name}.nii.gz"))
        assert np.array_equal(ours.dataobj, theirs.dataobj)
        assert ours.header.binaryblock == theirs.header.binaryblock


def test_the_orientation_is_kept_through_updates(patches):
    save_case("task", "a", *blobs((8, 16, 16)), orientation="LPS")
    patches(*TASK)
    for at in range(2):
        save_case("task", f"b{at}", *blobs((8, 16, 16), at + 1))
    summary = patches(*TASK)
    assert (table(summary, "spacing")[0]["orientation"], summary["changes"]["reused"]) == ("LPS", 1)
    assert table(patches(*TASK, "--refit"), "spacing")[0]["orientation"] == "RAS"


SPACINGS = [
    ((1, 1, 1), (0.7, 1.3, 0.5), None),
    ((2, 0.8, 0.8), (1, 0.8, 1.6), None),
    ((5, 0.8, 0.8), (2, 0.5, 1), 0),
    ((1, 1, 1), (0.9, 4, 0.9), 1),
    ((0.3, 1.25, 1.25), (0.6, 1, 1), None),
]


@pytest.mark.parametrize(("old", "new", "coarse_axis"), SPACINGS)
def test_resampling_is_that_of_nnunet_in_any_blocks(patches, monkeypatch, old, new, coarse_axis):
    monkeypatch.setattr(resampled, "_MOST_BLOCK_VOXELS", 3000)
    monkeypatch.setattr("recordmill.formats.arrays.sweep._CELL_BYTES", 1000)
    image, mask = blobs((19, 41, 30))
    image[3:9, 5:20] += 2000
    save_case("task", "a", image, mask, old)
    patches(*TASK[:1], "--patch_size=7,9,12", f"--spacing={','.join(map(str, new))}")
    expected = nnunet_way.resampled(image, old, new, coarse_axis)
    found = assembled("image", expected.shape)
    assert np.abs(found - expected).max() < 0.0002 * np.ptp(image)
    classes = nnunet_way.resampled(mask, old, new, coarse_axis, is_mask=True)
    assert np.array_equal(assembled("mask", expected.shape), classes)
    array = recordmill.open_array("task/imagesTr/a.nii.gz", spacing=new)
    assert np.array_equal(array.read()[..., 0], found)
    like = recordmill.open_array("task/labelsTr/a.nii.gz", is_mask=True, like=array)
    assert np.array_equal(like.read()[..., 0], classes)
    # The two grids fill the same space.
    (first,) = (each for each in reader_of() if not each["origin"].any())
    corner = np.array([5, -11, 17]) - np.array(old[::-1]) / 2
    assert first["affine"] @ (-0.5, -0.5, -0.5, 1) == pytest.approx([*corner, 1], abs=1e-5)
    assert first["spacing"] * expected.shape == pytest.approx(np.multiply(old, image.shape))


@pytest.mark.parametrize("seed", range(8))
def test_any_box_of_any_labels(seed):
    rng = np.random.default_rng(seed)
    mask, new = rng.integers(0, 5, rng.integers(3, 12, 3)), rng.uniform(0.5, 1.4, 3)
    resampling = Resampling.to_spacing(mask.shape, (1, 1, 1), new)
    start = rng.integers(0, resampling.new_shape)
    box = Box(start, rng.integers(start, resampling.new_shape) + 1)
    found = resampling.labels(lambda old: mask[old.slices()][..., None], box)[..., 0]
    expected = nnunet_way.resampled(mask, (1, 1, 1), new, is_mask=True)[box.slices()]
    assert np.array_equal(found, expected)


def test_few_thick_slices_get_a_low_percentile():
    grids = [((thickness, 1.5, 1.5), (10, 200, 200)) for thickness in (5, 10, 10, 10, 10, 10)]
    assert auto_spacing(grids) == (7.5, 1.5, 1.5)
    assert auto_spacing([(spacing, (90, 200, 200)) for spacing, _ in grids]) == (10, 1.5, 1.5)


def test_unlike_spacings_are_told(patches, cli):
    scans.write_task("task", 2, spacings=[(0.5, 1, 1), (7.5, 1, 1)])
    assert "0.5 to 7.5 mm along z" in notes(patches(*TASK, "--plan"))
    assert "differ" not in notes(patches("--image_dir=task", "--patch_size=1,16,16", "--plan"))
    patches(*TASK)
    cli("report", "out", "--output=page.html")
    assert "pass --spacing auto" in Path("page.html").read_text()


def test_a_channel_on_a_grid_of_its_own(patches):
    z, y, x = np.indices((8, 16, 16), "f4")
    scans.nifti(z + 2 * y + 3 * x).to_filename("fine.nii")
    z, y, x = 2 * np.indices((5, 9, 9), "f4")
    scans.nifti(z + 2 * y + 3 * x, (2, 2, 2), "LPI").to_filename("coarse.nii")
    flags = "--image=fine.nii,coarse.nii", "--patch_size=8,16,16"
    assert "its shape" in reason(patches(*flags, expect=1))
    patches(*flags, "--spacing=1,1,1")
    assert np.abs(np.diff(records()[0]["image"])).max() < 1e-4
    flags = "--image=coarse.nii,fine.nii", "--patch_size=8,16,16", "--spacing=1,1,1"
    assert "its shape" in reason(patches(*flags, out="uncovered", expect=1))


def write_split_task(held_out_offset=0):
    cases = {"train": ((2, 1, 1), 0), "test": ((4, 2, 2), held_out_offset)}
    for split, (spacing, offset) in cases.items():
        for at in range(2):
            image, mask = blobs((10, 20, 20), at + 2 * (split == "test"))
            part = "Ts" if split == "test" else "Tr"
            save_case("task", f"{split}{at}", image + offset, mask, spacing, part=part)


def test_fitting_is_on_train_alone_and_is_kept_until_a_refit(patches):
    write_split_task(held_out_offset=5000)
    flags = *TASK, "--spacing=auto", "--normalize=ct"
    first = patches(*flags)
    (row,), (space,) = table(first, "normalization"), table(first, "spacing")
    assert (space["z"], space["y"], space["x"]) == (2, 1, 1)
    foreground = np.concatenate(
        [image[mask > 0] for image, mask in map(blobs, [(10, 20, 20)] * 2, (0, 1))]
    )
    expected = foreground.mean(), foreground.std(), *np.percentile(foreground, (0.5, 99.5))
    assert [row[key] for key in ("mean", "std", "least", "most")] == pytest.approx(expected, 0.01)
    image = blobs((10, 20, 20))[0].clip(row["least"], row["most"])
    found = stitched("image", split="train")["train0"]
    assert found == pytest.approx((image - row["mean"]) / row["std"], abs=1e-5)

    for at in range(3):
        image, mask = blobs((10, 20, 20), 10 + at)
        save_case("task", f"new{at}", image + 300, mask, (3, 1, 1))
    update = patches(*flags)
    assert (table(update, "normalization"), table(update, "spacing")) == ([row], [space])
    assert update["changes"]["reused"] == 4
    assert stitched("mask").keys() == {"train0", "train1", "test0", "test1", "new0", "new1", "new2"}
    flags = *flags, "--pad"
    refit = patches(*flags, "--refit")
    assert table(refit, "spacing")[0]["z"] == 3
    assert table(refit, "normalization")[0]["mean"] > row["mean"] + 100
    assert patches(*flags)["status"] == "up to date"


def test_sources_that_leave_train_leave_the_fit(patches):
    scans.write_task("task", 4)
    before = table(patches(*TASK, "--normalize=ct"), "normalization")
    after = table(patches(*TASK, "--normalize=ct", *RATIOS), "normalization")
    assert (
        before
        != after
        == table(patches(*TASK, "--normalize=ct", *RATIOS, out="b"), "normalization")
    )


def test_each_channel_has_its_method(patches):
    image = blobs((8, 16, 16))[0]
    scans.nifti(np.stack([image] * 3, -1)).to_filename("a.nii")
    flags = "--image=a.nii", "--axes=xyzc", "--patch_size=8,16,16"
    patches(*flags, "--normalize=ZScore, percentile, none")
    found, (low, high) = records()[0]["image"], np.percentile(image, (0.5, 99.5))
    assert found[..., 0] == pytest.approx((image - image.mean()) / image.std(), abs=1e-5)
    assert found[..., 1] == pytest.approx((image.clip(low, high) - low) / (high - low), abs=1e-5)
    assert np.array_equal(found[..., 2], image)
    assert "names 2 methods" in reason(patches(*flags, "--normalize=ct,ct", expect=1))


def test_new_scans_are_cut_as_the_dataset_was(patches):
    write_split_task()
    patches(*TASK, "--spacing=auto", "--normalize=ct", "--patches_per_source=2")
    Path("new").mkdir()
    scans.nifti(blobs((10, 20, 20), 2)[0], (4, 2, 2), "PIL").to_filename("new/scan.nii.gz")
    flags = "--image_dir=new", "--settings_from=out"
    patches(*flags, out="cut")
    theirs = [each for each in records("test") if each["name"] == b"test0"]
    assert sorted(each["image"].tobytes() for each in records(out="cut")) == sorted(
        each["image"].tobytes() for each in theirs
    )
    assert patches(*flags, out="cut")["status"] == "up to date"
    with pytest.raises(recordmill.UsageError, match="--settings_from"):
        stitched("mask", split="train")
    failure = patches("--image_dir=new", "--settings_from=new", out="b", expect=2)
    assert "has no dataset" in failure["error"]


def test_no_value_is_blended_across_the_regions_of_one_source(patches):
    image = np.zeros((8, 16, 32), "f4")
    image[..., 16:], image[0, 0] = 1000, np.arange(32)
    scans.nifti(image, orientation="LPS").to_filename("a.nii")
    flags = "--image=a.nii", "--patch_size=8,8,8", "--orientation=RAS", "--spacing=1,1,0.7"
    patches(*flags, "--split_axis=x", "--train_size=0.5")
    assert all(not each["image"][1:].any() for each in records())
    volume = stitched("image", split="test")["a.nii (test)"]
    recordmill.save_nifti(volume, "back.nii", reader_of(), "a.nii (test)")
    back = nibabel.as_closest_canonical(nibabel.load("back.nii"))
    assert (back.shape, back.affine[0, 3]) == ((16, 16, 8), 5 + 16)


@pytest.mark.parametrize("spacing", ["1.4,1.4,1.4", "0.6,0.7,0.8", "1.3,0.4,0.4"])
def test_a_mask_comes_back_from_another_spacing(patches, monkeypatch, spacing):
    monkeypatch.setattr(stitching, "_MOST_HELD_BYTES", 1000)
    image, mask = blobs((30, 36, 40))
    save(series := slices(image, (1, 1, 1), (0, 1, 0, 0, 0, -1)), "ct")
    scans.segmentation(series, {"a": mask == 1, "b": mask == 2}).save_as("seg.dcm")
    flags = "--image=ct", "--mask=seg.dcm", "--patch_size=16,32,32", "--stride=12,24,24"
    patches(*flags, f"--spacing={spacing}", "--orientation=RAS", "--pad")
    reader = reader_of()
    ((name, scores),) = recordmill.stitch(reader, ((e["mask"] == range(3)) * 1.0 for e in reader))
    for found in scores.argmax(-1), stitched("mask")[name]:
        assert min(dice(found == at, mask == at) for at in (1, 2)) > 0.95
    recordmill.save_nifti(scores.argmax(-1), "back.nii.gz", reader, name)
    theirs = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames("ct"))
    assert sitk.ReadImage("back.nii.gz").IsSameImageGeometryAs(theirs, 1e-4, 1e-4)


def test_overlaps_are_blended_and_wrong_predictions_refused(patches):
    np.save("a.npy", np.zeros((8, 12), "u1"))
    patches("--image=a.npy", "--patch_size=8,8")
    reader = recordmill.RecordReader("out")
    shades = [np.full((8, 8), each["origin"][1] / 4) for each in reader_of()]
    ((_, picture),) = recordmill.stitch(reader, shades)
    assert picture.shape == (8, 12)
    assert (picture[0, 3], picture[0, 8]) == (0, 1)
    assert (np.diff(picture[0, 3:9]) > 0).all()
    wrong = {"1 predictions for 2": shades[:1], "more predictions": shades * 2, "batch": [shades]}
    for words, predictions in wrong.items():
        with pytest.raises(recordmill.UsageError, match=words):
            list(recordmill.stitch(reader, predictions))


def test_what_cannot_be_resampled(patches):
    np.save("bare.npy", np.zeros((8, 16, 16)))
    scans.nifti(np.full((8, 16, 16), np.nan)).to_filename("nan.nii")
    for path, words in ("bare.npy", "no spacing"), ("nan.nii", "NaN"):
        flags = f"--image={path}", "--patch_size=8,8,8", "--spacing=1,1,0.5"
        assert words in reason(patches(*flags, expect=1))


@pytest.mark.slow
def test_the_manual_goes_from_scans_to_dice(cli, tmp_path):
    scans.write_task("hippocampus", 12, (32, 34, 32))
    scans.write_export("export", shape=(8, 64, 64))
    shutil.copytree("hippocampus/imagesTr", "new_scans")
    names = {}
    for example in examples(ROOT / "docs/scans.md"):
        if example.startswith("recordmill "):
            cli(*shlex.split(example)[1:])
        else:
            exec(example.replace("steps_per_epoch=100", "steps_per_epoch=10"), names)
    assert len(names["scores"]) == 2
    assert min(map(np.mean, names["scores"].values())) > 0.6


@pytest.mark.slow
@needs_real_data
def test_real_scans(patches):
    folder = REAL_DATA / "scans"
    patches(f"--image_dir={folder}/liver", "--patch_size=3,256,256", "--segments=liver")
    assert sum(each["mask"].sum() for each in reader_of()) == 107_098
    image, mask = sorted((folder / "spine").iterdir())
    flags = f"--image={image}", f"--mask={mask}", "--patch_size=8,128,128"
    patches(*flags, "--spacing=5,0.35,0.35", "--orientation=RAS", out="spine")
    (found,) = stitched("mask", "spine").values()
    assert dice(found > 0, nibabel.load(mask).get_fdata().T > 0.5) > 0.95


def test_a_modality_is_not_sought_in_descriptions_and_a_preview_is_no_slice(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    values = scans.body()
    save(slices(values), "both", "CT")
    other = {"Modality": "PT", "SeriesDescription": "CT corrected"}
    save(slices(values + 1, SeriesInstanceUID="1.2.3.4", **other), "both", "PT")
    Image.new("L", (8, 8)).save("both/preview.jpg")
    save(slices(values), "alone")
    chosen, alone = (recordmill.open_array(each) for each in ("both:CT", "alone"))
    np.testing.assert_array_equal(chosen.read(), alone.read())
