"""Pairing and splitting, which see only names."""

import itertools
import random
import shlex

import pytest

from recordmill import PairsConfig
from recordmill.dataset.parent import Parent
from recordmill.engine.result import Result
from recordmill.engine.split_outputs import split_destination
from recordmill.inputs.input import Input
from recordmill.inputs.splits.splitting import split_inputs
from recordmill.jobs.masks.pairing import NameFlags, Naming, pair_names


def config(**fields):
    return PairsConfig(**{"image_dir": "d", "train_size": 0.8, "validation_size": 0.1} | fields)


def split_names(names, config):
    found = [Input(name) for name in names]
    config = config.model_copy(update={"duplicates": "ignore"})
    parent = Parent(split_destination(config.output_dir, config, ()))
    inputs = split_inputs(found, config, parent, Result(), "pairs")
    return [[each.name for each in inputs if each.split == split] for split in config.shares]


def paired(names, **fields):
    flags = NameFlags(**config(**fields).model_dump(include=set(NameFlags._fields)))
    return pair_names(names, names, Naming(flags, "/d", "/d"))


@pytest.mark.parametrize(
    ("masks", "fields"),
    [
        ({"a.b.jpg": "a.b_mask.jpg", "x/[1] #é.JPG": "x/[1] #é_mask.jpg"}, {}),
        ({"A.jpg": "A_mask.jpg", "a.jpg": "a_mask.jpg", "b.jpg": "B_MASK.JPG"}, {}),
        ({"\u00e9.jpg": "e\u0301_mask.jpg", "{stem}.jpg": "{stem}_mask.jpg"}, {}),
        ({"a.jpg": "a_mask.gif"}, {"mask_suffix": "_mask.gif"}),
        ({"a_in.png": "a.png"}, {"image_suffix": "_in.png", "mask_suffix": ".png"}),
        ({"a.JPEG": "a_mask.jpg", "b.jpg": "b_mask.jpeg", "c.jpeg": "c_mask.JPEG"}, {}),
        (
            {"a.tif": "a_m.tiff", "b.TIFF": "b_m.tif"},
            {"image_suffix": ".tiff", "mask_suffix": "_m.tif"},
        ),
        (
            {"i/a.tif": "m/a.TIFF", "i/b.tiff": "m/b.tif"},
            {"image_glob": "i/*.tif", "mask_pattern": "m/{stem}.tiff"},
        ),
        ({"a.tif": "a.tiff"}, {"image_suffix": ".tif", "mask_suffix": ".tiff"}),
        (
            {f"{tile}/images/a.png": f"{tile}/masks/a.png" for tile in "12"},
            {"image_glob": "**/images/*", "mask_pattern": "{dir}/../masks/{stem}.png"},
        ),
        ({"images/a.jpg": "masks/m_a.jpg"}, {"mask_pattern": "masks/m_{stem}.jpg"}),
    ],
)
def test_layouts(masks, fields):
    pairing = paired([*masks, *masks.values()], **fields)
    assert pairing.masks == masks
    assert not pairing.unmatched + pairing.orphans


def test_what_does_not_pair_is_told():
    pairing = paired(["a.jpg", "A.jpg", "a_mask.jpg", "b.jpg", "c_mask.jpg"])
    assert pairing.masks == {"a.jpg": "a_mask.jpg"}
    assert (pairing.unmatched, pairing.orphans) == (["A.jpg", "b.jpg"], ["c_mask.jpg"])
    assert paired(["a.jpg"], mask_suffix=".jpg").unmatched == ["a.jpg"]
    assert len(paired(["1/a.jpg", "2/a.jpg", "a.png"], mask_pattern="{stem}.png").contested) == 2


def test_two_spellings_of_one_name_are_ambiguous():
    pairing = paired(["a.jpg", "a_mask.jpg", "a_mask.jpeg", "b.jpg", "b.jpeg", "b_mask.jpg"])
    assert pairing.ambiguous == {"a.jpg": ["a_mask.jpeg", "a_mask.jpg"]}
    assert pairing.contested == {"b.jpeg": "b_mask.jpg", "b.jpg": "b_mask.jpg"}
    assert not pairing.masks
    assert not pairing.orphans


def test_a_picture_that_shares_a_stem_is_no_mask():
    assert paired(["a.png", "a.jpg"], image_suffix=".png").unmatched == ["a.png"]

    def from_two_folders(masks, **fields):
        flags = NameFlags(**config(**fields).model_dump(include=set(NameFlags._fields)))
        return pair_names(["a.jpg", "b.jpg"], masks, Naming(flags, "/i", "/m")).masks

    assert from_two_folders(["a.jpg", "b_mask.jpg"]) == {"b.jpg": "b_mask.jpg"}
    assert not from_two_folders(["a.jpg", "b.jpg"], mask_suffix=".png")
    assert from_two_folders(["a.jpg", "b.jpg"]) == {"a.jpg": "a.jpg", "b.jpg": "b.jpg"}


def test_an_image_of_another_format_that_has_a_mask_is_not_passed_over(cli, tmp_path):
    (tmp_path / "d").mkdir()
    for name in ("a.jpg", "a_mask.jpg", "b.png", "b_mask.jpg"):
        (tmp_path / "d" / name).write_text(name)
    command = ["pairs", "--image_dir=d", "--train_size=1", "--validation_size=0", "--plan"]
    assert "b.png: it has a mask, but does not end in .jpg" in cli(*command, expect=1).err
    assert cli(*command, "--image_glob=?.*", "--json").json["records"] == 2


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}.jpg", "{}_label.png"),
        ("{}.jpg", "{}_label.jpg"),
        ("{}_sat.jpg", "{}_mask.png"),
        ("images/{}.jpg", "masks/{}.jpg"),
        ("t {}/images/a.jpg", "t {}/masks/a.png"),
        ("rat{}/x.jpg", "derived/labels/rat{}/x_seg.jpg"),
    ],
)
def test_the_error_offers_flags_that_work(image, mask, cli, tmp_path):
    for name, number in itertools.product((image, mask), range(12)):
        (path := tmp_path / "d" / name.format(number)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"x")
    command = ["pairs", "--image_dir=d", "--train_size=1", "--validation_size=0", "--plan"]
    message, flags = cli(*command, expect=1).err.split("would pair them: ")
    assert "sought was" in message
    assert cli(*command, *shlex.split(flags), "--json").json["records"] == 12


def test_sizes_round_as_the_scripts_do_and_nothing_is_left_out():
    # With fewer, rounding may leave a split empty, which test_honest_splits.py covers.
    for count, train in itertools.product([25, 30, 101], range(5, 101, 5)):
        names = [f"{number:03}" for number in range(count)]
        for val in {0, (100 - train) // 2, 100 - train} - {2}:
            splits = split_names(names, config(train_size=train / 100, validation_size=val / 100))
            assert sorted(itertools.chain(*splits)) == names
            assert len(splits[0]) == round(count * (train / 100))
            if train + val == 100:
                assert not splits[2]
            else:
                assert len(splits[1]) == min(round(count * (val / 100)), count - len(splits[0]))


def test_order():
    names = list("abcdefghij")
    assert split_names(names[::-1], config(shuffle=False)) == [names[:8], ["i"], ["j"]]
    assert ["".join(split) for split in split_names(names, config())] == ["djeifgca", "b", "h"]
    assert split_names(names, config(seed=1)) != split_names(names, config())


@pytest.mark.parametrize("group_by", [None, r"p(\d+)/"])
def test_stable_splits_never_move_a_file(group_by):
    names = [f"p{number % 500}/{number}" for number in range(3000)]
    stable = config(split_mode="stable", group_by=group_by)
    before, after = split_names(names[::3], stable), split_names(names, stable)
    assert all(set(old) <= set(new) for old, new in zip(before, after, strict=True))
    assert [len(split) / 3000 for split in after] == pytest.approx([0.8, 0.1, 0.1], abs=0.04)


@pytest.mark.parametrize("seed", range(12))
def test_groups_stay_whole_and_come_near_the_ratios(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 30) for _ in range(6 if seed % 2 else 60)]
    names = [f"p{group}/{number}" for group, size in enumerate(sizes) for number in range(size)]
    splits = split_names(names, config(group_by=r"p\d+", seed=seed))
    groups = [{name.split("/")[0] for name in split} for split in splits]
    assert sum(map(len, groups)) == len(sizes)

    def miss(totals):
        shares = zip(totals, (0.8, 0.1, 0.1), strict=True)
        return sum((total - share * len(names)) ** 2 for total, share in shares)

    best = 3
    if len(sizes) == 6:
        best = min(
            miss(
                [sum(itertools.compress(sizes, (at == split for at in way))) for split in range(3)]
            )
            for way in itertools.product(range(3), repeat=6)
            if len(set(way)) == 3
        )
    assert miss(map(len, splits)) <= best + 1e-6
