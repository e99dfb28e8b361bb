"""Takes the graph out of a TFF computation, and converts between nested values and that graph's leaves."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_ad.errors import UserError
from tff_ad.execution.graphs import SerializedGraph
from tff_ad.execution.reduce_loops import with_reductions_as_loops

# Names the op that takes a dataset's first element, in a process that has a shortcut for clients in memory.
HEAD = "tff_ad_head"
_IGNORE_EXTERNAL_STATE = 1


def graph_of(computation: tff.Computation) -> SerializedGraph:
    """A dataset, which comes first in the argument if there is one, is fed serialized."""
    proto = tff.framework.serialize_computation(computation).tensorflow
    parameter = computation.type_signature.parameter
    members = [] if parameter is None else tff.structure.flatten(parameter)
    feeds = dict(zip(_tensor_names(proto.parameter), members, strict=True))
    datasets = [name for name, member in feeds.items() if isinstance(member, tff.SequenceType)]
    if len(datasets) > 1:
        raise UserError("This engine takes one dataset a client. Use the stock engine.")
    specs = {name: tf.TensorSpec([], tf.string) for name in datasets}
    specs |= {name: tf.TensorSpec(leaf.shape, leaf.dtype) for name, leaf in feeds.items() if name not in datasets}
    results = list(_tensor_names(proto.result))
    graph = with_reductions_as_loops(proto.graph_def.value)
    return SerializedGraph(graph, specs, len(datasets), results, proto.initialize_op, "".join(datasets))


def with_head_fed(work: SerializedGraph, element: tff.Type) -> SerializedGraph | None:
    """The shortcut, if the graph has one: it takes the leaves of a dataset's only element, which spares an iterator."""
    for node in tf.compat.v1.GraphDef.FromString(work.graph).node:
        if node.op == "DatasetToSingleElement" and HEAD.encode() in node.attr["metadata"].s:
            leaves = tff.structure.flatten(element)
            # tf.data orders a dict's leaves by key, and TFF by position.
            positions = tf.nest.flatten(from_leaves(range(len(leaves)), element))
            feeds = {
                f"{node.name}:{positions.index(position)}": tf.TensorSpec(leaf.shape, leaf.dtype)
                for position, leaf in enumerate(leaves)
            }
            feeds |= {name: spec for name, spec in work.feeds.items() if name != work.dataset}
            return work._replace(feeds=feeds, data_feeds=len(leaves))
    return None


def serialized_pipeline(dataset: tf.data.Dataset) -> bytes:
    """The pipeline, not its elements: files and generators are read again each time that it is iterated."""
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise UserError("A client's dataset never ends. Leave out .repeat(), or give it a count.")
    variant = tf.data.experimental.to_variant(dataset)
    return tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=_IGNORE_EXTERNAL_STATE).numpy()


def refuse_python(pipeline: bytes) -> None:
    """For an engine that iterates the pipeline in another process."""
    functions = tf.compat.v1.GraphDef.FromString(pipeline).library.function
    if any("PyFunc" in node.op for function in functions for node in function.node_def):
        raise UserError("A client's dataset runs Python code, such as a generator, which only LocalEngine can do.")


def _tensor_names(binding: Any) -> Iterator[str]:
    match binding.WhichOneof("binding"):
        case "tensor":
            yield binding.tensor.tensor_name
        case "sequence":
            yield binding.sequence.variant_tensor_name
        case "struct":
            for element in binding.struct.element:
                yield from _tensor_names(element)


def to_leaves(value: Any, value_type: tff.Type, convert: Callable[[Any], Any] = np.asarray) -> list[Any]:
    if not isinstance(value_type, tff.StructType):
        return [convert(value)]
    return [
        leaf
        for index, (name, member) in enumerate(tff.structure.iter_elements(value_type))
        for leaf in to_leaves(value[name if isinstance(value, Mapping) else index], member, convert)
    ]


def check_elements(dataset: tf.data.Dataset, element_type: tff.Type, whole: bool) -> None:
    """A client's data must have the fields, types and shapes that the process takes, and no others if `whole`."""
    try:
        specs = to_leaves(dataset.element_spec, element_type, lambda spec: tf.TensorSpec(spec.shape, spec.dtype))
    except (KeyError, IndexError, TypeError, AttributeError):
        specs = []
    if not specs or (whole and len(specs) != len(tf.nest.flatten(dataset.element_spec))):
        raise UserError(f"A client's data must be {element_type}, not {dataset.element_spec}.")
    for spec, wanted in zip(specs, tff.structure.flatten(element_type), strict=True):
        if not spec.is_compatible_with(tf.TensorSpec(wanted.shape, wanted.dtype)):
            found = f"{spec.dtype.name} of the shape {spec.shape}"
            raise UserError(f"A client's data has {found} where the model takes {wanted}.")


def from_leaves(leaves: Iterable[Any], value_type: tff.Type) -> Any:
    def take(remaining: Iterator[Any], wanted: tff.Type) -> Any:
        if not isinstance(wanted, tff.StructType):
            return next(remaining)
        members = tff.structure.iter_elements(wanted)
        return tff.structure.Struct([(name, take(remaining, member)) for name, member in members])

    return tff.types.type_to_py_container(take(iter(leaves), value_type), value_type)
