"""ASAP's XML."""

from xml.etree import ElementTree

from recordmill.formats.regions.shapes import Drawing, Region, polygon, xml_points

_WITHOUT_AREA = ("dot", "pointset", "measurement")


def from_asap(root: ElementTree.Element) -> Drawing:
    regions = []
    for number, each in enumerate(root.iter("Annotation"), 1):
        corners = sorted(each.iter("Coordinate"), key=lambda at: int(at.get("Order", 0)))
        is_area = each.get("Type", "").lower() not in _WITHOUT_AREA
        group = each.get("PartOfGroup", "None")
        regions.append(
            Region(
                each.get("Name") or f"annotation {number:,}",
                "" if group == "None" else group,
                polygon(xml_points(corners) if is_area else ()),
            )
        )
    return Drawing(regions)
