"""Builders for the content items of an SR, one for each value type (PS3.3 C.17.3, C.18)."""

from collections.abc import Sequence

from analyzers.results import Code, Unit
from sr_templates.encoding import Attributes, Item, Value, code_sequence, item

# Relationship types
CONTAINS = "CONTAINS"
CONTEXT = "HAS OBS CONTEXT"
MODIFIER = "HAS CONCEPT MOD"


def container_attributes(name: Code, children: Sequence[Item], template_id: str | None = None) -> Attributes:
    """Return a container unencoded, as the root needs: its attributes are mixed with the document's."""
    template = item(MappingResource="DCMR", TemplateIdentifier=template_id)
    return {
        "ValueType": "CONTAINER",
        "ConceptNameCodeSequence": code_sequence(name),
        "ContinuityOfContent": "SEPARATE",
        "ContentSequence": list(children),
        **({"ContentTemplateSequence": [template]} if template_id else {}),
    }


def container(name: Code, children: Sequence[Item], template_id: str | None = None) -> Item:
    return item(RelationshipType=CONTAINS, **container_attributes(name, children, template_id))


def text(relationship: str, name: Code, value: str) -> Item:
    return _content_item(relationship, "TEXT", name, TextValue=value)


def code(relationship: str, name: Code, value: Code, children: Sequence[Item] = ()) -> Item:
    return _content_item(relationship, "CODE", name, children, ConceptCodeSequence=code_sequence(value))


def uid(relationship: str, name: Code, value: str) -> Item:
    return _content_item(relationship, "UIDREF", name, UID=value)


def image(name: Code, reference: Item) -> Item:
    return _content_item(CONTAINS, "IMAGE", name, ReferencedSOPSequence=[reference])


def key_object(value_type: str, reference: Item) -> Item:
    """In TID 2010, a reference has no concept name."""
    return item(RelationshipType=CONTAINS, ValueType=value_type, ReferencedSOPSequence=[reference])


def number(name: Code, value: float, unit: Unit, children: Sequence[Item]) -> Item:
    """Viewers print NumericValue, so it is rounded. FloatingPointValue has the full precision."""
    measured = item(
        NumericValue=round(value, unit.decimals + 1),
        FloatingPointValue=value,
        MeasurementUnitsCodeSequence=code_sequence(unit.code),
    )
    return _content_item(CONTAINS, "NUM", name, children, MeasuredValueSequence=[measured])


def point(name: Code, column_row: tuple[float, float], image_reference: Item) -> Item:
    """The position in an image that a measurement comes from (TID 320)."""
    source = item(
        RelationshipType="SELECTED FROM", ValueType="IMAGE", ReferencedSOPSequence=[image_reference]
    )
    return _content_item(
        "INFERRED FROM", "SCOORD", name, [source], GraphicType="POINT", GraphicData=column_row
    )


def _content_item(
    relationship: str, value_type: str, name: Code, children: Sequence[Item] = (), /, **value: Value
) -> Item:
    return item(
        RelationshipType=relationship,
        ValueType=value_type,
        ConceptNameCodeSequence=code_sequence(name),
        **value,
        **({"ContentSequence": list(children)} if children else {}),
    )
