"""The viewers' files of regions, in the forms that they and other programs give them."""

import json

import numpy as np
import pytest

from recordmill.errors import InputError
from recordmill.formats.regions import Role, read_regions
from tests.slide_files import NEST, TUMOR, feature, imagescope

RADIUS = 1000


@pytest.fixture
def read(tmp_path):
    def regions(text):
        path = tmp_path / ("a.xml" if text.startswith("<") else "a.geojson")
        path.write_text(text)
        return read_regions(str(path), 1).regions

    return regions


def classified(classification):
    annotation = feature(*NEST)
    annotation["properties"]["classification"] = classification
    return json.dumps([annotation])


@pytest.mark.parametrize(
    ("classification", "label"),
    [
        ({"names": ["Tumor", "Positive"], "color": [1, 2, 3]}, "Tumor: Positive"),
        ({"name": "Positive", "parentClass": {"name": "Tumor"}}, "Tumor: Positive"),
        (["Tumor", "Positive"], "Tumor: Positive"),
        ('{ "name": "Tumor", "color": [ 200, 0, 0 ] }', "Tumor"),
        (repr({"name": "Crohn's", "colorRGB": -3670016}), "Crohn's"),
        (repr({"color": np.int32([1, 2, 3]), "names": np.array(["A", "B"], object)}), "A: B"),
        (json.dumps(json.dumps({"name": "Tumor"})), "Tumor"),
        ("Tumor", "Tumor"),
        ("[old] Tumor", "[old] Tumor"),
        ("None", "Unclassified"),
        (float("nan"), "Unclassified"),
    ],
)
def test_a_classification_in_any_form_gives_its_name(classification, label, read):
    assert read(classified(classification))[0].label == label


@pytest.mark.parametrize("text", ["{'name': open('ran', 'w').name}", '{"name": "Tum'])
def test_a_classification_that_is_not_data_is_refused(text, read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="classification"):
        read(classified(text))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("legacy_id", "properties"),
    [("TMACoreObject", {}), ("0c0f", {"object_type": "tma_core"}), ("0c0f", {"type": "tmaCore"})],
)
def test_each_version_of_qupath_marks_a_missing_core(legacy_id, properties, read):
    core = feature(*NEST) | {"id": legacy_id, "properties": properties | {"isMissing": True}}
    assert read(json.dumps(core))[0].role is Role.ABSENT


def region(points, attributes="", **stated):
    vertices = "".join(f'<Vertex X="{x:.0f}" Y="{y:.0f}"/>' for x, y in points)
    words = " ".join(f'{key}="{value}"' for key, value in stated.items())
    return (
        f"<Region {words}><Attributes>{attributes}</Attributes>"
        f"<Vertices>{vertices}</Vertices></Region>"
    )


def layer(*regions, name="", attributes=""):
    return (
        f'<Annotations><Annotation Id="1" Name="{name}"><Attributes>{attributes}</Attributes>'
        f"<Regions>{''.join(regions)}</Regions></Annotation></Annotations>"
    )


def arcs(count, radius=RADIUS, gap=0):
    """The strokes of a circle, each ending `gap` pixels before the next one."""
    starts = np.linspace(0, 2 * np.pi, count + 1)
    turns = np.linspace(starts[:-1], starts[1:] - gap / radius, 40, axis=1)
    return list(2000 + radius * np.stack([np.cos(turns), np.sin(turns)], axis=2))


def square(left, top, side=400):
    return [(left, top), (left + side, top), (left + side, top + side), (left, top + side)]


@pytest.mark.parametrize(("count", "gap"), [(2, 0), (3, 60), (5, 20), (9, 0)])
def test_strokes_in_any_order_and_direction_are_one_outline(count, gap, read):
    rng = np.random.default_rng(count)
    strokes = [region(each[:: rng.choice([1, -1])]) for each in arcs(count, gap=gap)[1:]]
    strokes.append(region(arcs(count, gap=gap)[0], Text="Tumor"))
    strokes += [region(each, NegativeROA=1) for each in arcs(3, RADIUS / 2)]
    (ring,) = read(layer(*rng.permutation(strokes)))
    assert ring.label == "Tumor"
    assert ring.shape.area == pytest.approx(0.75 * np.pi * RADIUS**2, rel=0.01)


def test_straight_strokes_close_and_polygons_that_touch_stay_apart(read):
    corners = square(0, 0)
    (whole,) = read(layer(*(region([corners[at - 1], corners[at]]) for at in range(4))))
    assert whole.shape.area == 400**2
    touching = read(layer(region(square(400, 400)), region(square(400, 400, -400))))
    assert [each.shape.area for each in touching] == [400**2] * 2


def test_strokes_that_may_or_may_not_be_one_outline_are_refused(read):
    with pytest.raises(InputError, match="one outline or two"):
        read(layer(*map(region, arcs(4, gap=200))))


def test_an_island_in_a_hole_stays(read):
    hole = region(square(100, 100, 200), NegativeROA=1)
    regions = read(layer(region(square(0, 0)), hole, region(square(150, 150, 100))))
    assert sum(each.shape.area for each in regions) == 400**2 - 200**2 + 100**2


def test_the_negative_pen_in_a_layer_of_its_own_is_left_out_of_all(read):
    head, _, tail = imagescope([TUMOR, NEST]).rpartition('NegativeROA="0"')
    tumour, hole = read(f'{head}NegativeROA="1"{tail}')
    assert (tumour.role, hole.role, hole.shape.area) == (Role.ANNOTATION, Role.ABSENT, 220 * 200)


@pytest.mark.parametrize(
    ("kind", "points", "area"),
    [
        (1, [(100, 100), (500, 300)], 400 * 200),
        (1, [(100, 100), (500, 100), (100, 300), (500, 300)], 400 * 200),
        (2, [(500, 300), (100, 100)], np.pi * 200 * 100),
        (2, square(0, 0), np.pi * 200**2),
        (3, square(0, 0), 0),
        (4, [(100, 100), (500, 300)], 0),
    ],
)
def test_rectangles_ellipses_arrows_and_rulers(kind, points, area, read):
    (figure,) = read(layer(region(points, Type=kind)))
    assert figure.shape.area == pytest.approx(area, rel=1e-3)


def attribute(name, value):
    return f'<Attribute Name="{name}" Id="0" Value="{value}"/>'


@pytest.mark.parametrize(
    ("name", "of_layer", "text", "of_region", "label"),
    [
        ("Tumor", attribute("Description", "by day"), "check", "", "Tumor"),
        ("", attribute("Description", "Tumor"), "", "", "Tumor"),
        ("", attribute("Tumor", ""), "", "", "Tumor"),
        ("", attribute("Description", ""), "", "", "Unclassified"),
        ("", attribute("Description", "all"), "", attribute(1, "Benign"), "Benign"),
        ("", "", "", attribute(1, "0.53") + attribute(2, "Benign"), "Benign"),
        ("Layer 1", "", "Benign", "", "Benign"),
        ("Layer 1", "", "", "", "Layer 1"),
    ],
)
def test_where_imagescope_keeps_a_class(name, of_layer, text, of_region, label, read):
    drawn = region(square(0, 0), of_region, Text=text)
    assert read(layer(drawn, name=name, attributes=of_layer))[0].label == label
