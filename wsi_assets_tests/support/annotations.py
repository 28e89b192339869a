"""Rectangles as QuPath and ASAP save them."""

import json


def feature(box, classification=None, **properties):
    left, top, right, bottom = box
    ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
    named = {"name": classification} if isinstance(classification, str) else classification
    return {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": [ring]},
        "properties": {"objectType": "annotation", "classification": named} | properties,
    }


def qupath(*features):
    return json.dumps({"type": "FeatureCollection", "features": features}).encode()


def asap(boxes, parents=()):
    shapes = "".join(
        f'<Annotation Type="Polygon" PartOfGroup="{group}"><Coordinates>'
        + "".join(
            f'<Coordinate Order="{order}" X="{x}" Y="{y}"/>'
            for order, (x, y) in enumerate([(left, top), (right, top), (right, bottom), (left, bottom)])
        )
        + "</Coordinates></Annotation>"
        for group, (left, top, right, bottom) in boxes.items()
    )
    groups = "".join(f'<Group Name="{name}" PartOfGroup="{parent}"/>' for name, parent in parents)
    body = f"<Annotations>{shapes}</Annotations><AnnotationGroups>{groups}</AnnotationGroups>"
    return f"<ASAP_Annotations>{body}</ASAP_Annotations>".encode()
