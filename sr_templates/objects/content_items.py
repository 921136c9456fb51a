"""The nodes of an SR's content tree (PS3.3 C.17.3, C.18)."""

from collections.abc import Sequence

from analyzers.results import Code, Unit
from sr_templates.encoding import Attributes, Item, Value, coded, item

CONTAINS = "CONTAINS"
CONTEXT = "HAS OBS CONTEXT"
MODIFIER = "HAS CONCEPT MOD"


def container_attributes(name: Code, children: Sequence[Item], template_id: str | None = None) -> Attributes:
    """The root container's attributes are the document's own, so they come unencoded."""
    template = item(MappingResource="DCMR", TemplateIdentifier=template_id)
    return {
        "ValueType": "CONTAINER",
        "ConceptNameCodeSequence": coded(name),
        "ContinuityOfContent": "SEPARATE",
        "ContentSequence": list(children),
        **({"ContentTemplateSequence": [template]} if template_id else {}),
    }


def container(name: Code, children: Sequence[Item], template_id: str | None = None) -> Item:
    return item(RelationshipType=CONTAINS, **container_attributes(name, children, template_id))


def text(relationship: str, name: Code, value: str) -> Item:
    return _node(relationship, "TEXT", name, TextValue=value)


def code(relationship: str, name: Code, value: Code, children: Sequence[Item] = ()) -> Item:
    return _node(relationship, "CODE", name, children, ConceptCodeSequence=coded(value))


def uid(relationship: str, name: Code, value: str) -> Item:
    return _node(relationship, "UIDREF", name, UID=value)


def image(name: Code, reference: Item) -> Item:
    return _node(CONTAINS, "IMAGE", name, ReferencedSOPSequence=[reference])


def selected(value_type: str, reference: Item) -> Item:
    """TID 2010 gives its references no purpose."""
    return item(RelationshipType=CONTAINS, ValueType=value_type, ReferencedSOPSequence=[reference])


def number(name: Code, value: float, unit: Unit, children: Sequence[Item]) -> Item:
    """Viewers print NumericValue, so it is rounded; programs get the whole number beside it."""
    measured = item(
        NumericValue=round(value, unit.decimals + 1),
        FloatingPointValue=value,
        MeasurementUnitsCodeSequence=coded(unit.code),
    )
    return _node(CONTAINS, "NUM", name, children, MeasuredValueSequence=[measured])


def point(name: Code, column_row: tuple[float, float], image_reference: Item) -> Item:
    """TID 320: where in an image a measurement comes from."""
    source = item(
        RelationshipType="SELECTED FROM", ValueType="IMAGE", ReferencedSOPSequence=[image_reference]
    )
    return _node("INFERRED FROM", "SCOORD", name, [source], GraphicType="POINT", GraphicData=column_row)


def _node(
    relationship: str, value_type: str, name: Code, children: Sequence[Item] = (), /, **value: Value
) -> Item:
    return item(
        RelationshipType=relationship,
        ValueType=value_type,
        ConceptNameCodeSequence=coded(name),
        **value,
        **({"ContentSequence": list(children)} if children else {}),
    )
