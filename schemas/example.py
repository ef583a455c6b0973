"""`tf.train.Example` without TensorFlow.

The message types live in a descriptor pool of their own, so they cannot clash with TensorFlow's
copies in the same process.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Protobuf stops at 2 GiB. This leaves room for the names and the framing.
MAX_RECORD_BYTES = 2**31 - 2**20
_Field = descriptor_pb2.FieldDescriptorProto


def _describe_messages() -> descriptor_pb2.FileDescriptorProto:
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", package="tf", syntax="proto3")

    def add_submessage(owner: Any, name: str, number: int, of: str, **options: Any) -> None:
        owner.field.add(
            name=name, number=number, type=_Field.TYPE_MESSAGE, type_name=f".tf.{of}", **options
        )

    def add_map(owner: Any, name: str, entry_name: str, of: str) -> None:
        entry = owner.nested_type.add(name=entry_name, options={"map_entry": True})
        entry.field.add(name="key", number=1, type=_Field.TYPE_STRING)
        add_submessage(entry, "value", 2, of)
        add_submessage(owner, name, 1, f"{owner.name}.{entry_name}", label=_Field.LABEL_REPEATED)

    feature = file.message_type.add(name="Feature", oneof_decl=[{"name": "kind"}])
    kinds = {"Bytes": _Field.TYPE_BYTES, "Float": _Field.TYPE_FLOAT, "Int64": _Field.TYPE_INT64}
    for number, (kind, field_type) in enumerate(kinds.items(), start=1):
        values = file.message_type.add(name=f"{kind}List")
        values.field.add(name="value", number=1, type=field_type, label=_Field.LABEL_REPEATED)
        add_submessage(feature, f"{kind.lower()}_list", number, values.name, oneof_index=0)
    add_map(file.message_type.add(name="Features"), "feature", "FeatureEntry", "Feature")
    add_submessage(file.message_type.add(name="Example"), "features", 1, "Features")
    steps = file.message_type.add(name="FeatureList")
    add_submessage(steps, "feature", 1, "Feature", label=_Field.LABEL_REPEATED)
    lists = file.message_type.add(name="FeatureLists")
    add_map(lists, "feature_list", "FeatureListEntry", "FeatureList")
    sequence = file.message_type.add(name="SequenceExample")
    add_submessage(sequence, "context", 1, "Features")
    add_submessage(sequence, "feature_lists", 2, "FeatureLists")

    # An Example without its map and its choice of kinds. Protobuf merges what it reads twice, so
    # Examples end to end read as one of these, with all their keys and values in four lists.
    values = file.message_type.add(name="AllValues")
    for number, kind in enumerate(kinds, start=1):
        add_submessage(values, f"{kind.lower()}_list", number, f"{kind}List")
    entries = file.message_type.add(name="AllEntries")
    entries.field.add(name="keys", number=1, type=_Field.TYPE_BYTES, label=_Field.LABEL_REPEATED)
    add_submessage(entries, "values", 2, "AllValues")
    add_submessage(file.message_type.add(name="AllFeatures"), "entries", 1, "AllEntries")
    add_submessage(file.message_type.add(name="Examples"), "features", 1, "AllFeatures")
    return file


_POOL = descriptor_pool.DescriptorPool()
_POOL.Add(_describe_messages())
Example: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("tf.Example"))
Examples: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("tf.Examples"))
SequenceExample: Any = message_factory.GetMessageClass(
    _POOL.FindMessageTypeByName("tf.SequenceExample")
)


def encode_in_order(features: Mapping[str, bytes | Sequence[int]]) -> bytes:
    """As `encode_example`, but the features keep their order. Any order parses the same."""
    singles = (Example.FromString(encode_example({name: features[name]})) for name in features)
    # On the wire, a list of one bytes value looks like a message with one submessage.
    wrapper = Example().features.feature[""].bytes_list
    wrapper.value.append(b"".join(each.features.SerializeToString() for each in singles))
    payload: bytes = wrapper.SerializeToString()
    return payload


def encode_lists(features: Mapping[str, tuple[str, Sequence[Any]]]) -> bytes:
    """Serialises each feature's kind of list and its values, in protobuf's canonical form."""
    example = Example()
    for name, (kind, values) in features.items():
        getattr(example.features.feature[name], kind).value.extend(values)
    payload: bytes = example.SerializeToString(deterministic=True)
    return payload


def encode_example(features: Mapping[str, bytes | Sequence[int]]) -> bytes:
    """Takes one bytes value or a list of int64 for each feature."""
    return encode_lists(
        {
            name: ("bytes_list", [value]) if isinstance(value, bytes) else ("int64_list", value)
            for name, value in features.items()
        }
    )
