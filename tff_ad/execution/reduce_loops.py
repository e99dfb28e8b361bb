"""Turns each `dataset.reduce` of a graph, as in TFF's own algorithms, into an ordinary loop.

TensorFlow builds the function of a `ReduceDataset` op anew in every call, which takes longer than a small client's
training. A loop is built once for the session.
"""

from typing import Any

import tensorflow as tf


def with_reductions_as_loops(serialized: bytes) -> bytes:
    if b"ReduceDataset" not in serialized:
        return serialized
    graph = tf.compat.v1.GraphDef.FromString(serialized)
    functions = {function.signature.name: function for function in graph.library.function}
    for function in list(functions.values()):
        for node in [node for node in function.node_def if node.op == "ReduceDataset"]:
            loop = _loop_like(node, functions[node.attr["f"].func.name])
            graph.library.function.extend([loop.function_def, *loop.graph.as_graph_def().library.function])
            _call_instead(function, node, loop.function_def.signature)
    return graph.SerializeToString()


def _loop_like(node: Any, step: Any) -> Any:
    """A function of the op's inputs. Its `step` takes the state, an element and then what it captured."""
    states, captured = (list(node.attr[name].list.type) for name in ("Tstate", "Targuments"))
    inputs = [argument.type for argument in step.signature.input_arg]
    element = inputs[len(states) : len(inputs) - len(captured)]
    layout = {"output_types": element, "output_shapes": [None] * len(element)}

    def loop(dataset: tf.Tensor, *given: tf.Tensor) -> list[tf.Tensor]:
        iterator = tf.raw_ops.AnonymousIteratorV3(**layout)
        tf.raw_ops.MakeIterator(dataset=dataset, iterator=iterator)

        def following() -> tf.Tensor:
            return tf.raw_ops.IteratorGetNextAsOptional(iterator=iterator, **layout)

        def body(optional: tf.Tensor, state: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
            arguments = [*state, *tf.raw_ops.OptionalGetValue(optional=optional, **layout), *given[len(states) :]]
            state = tf.raw_ops.StatefulPartitionedCall(args=arguments, Tout=states, f=step.signature.name)
            return following(), state

        start = (following(), list(given[: len(states)]))
        return tf.while_loop(
            lambda optional, _: tf.raw_ops.OptionalHasValue(optional=optional), body, start, parallel_iterations=1
        )[1]

    specs = [tf.TensorSpec(None, kind) for kind in (tf.variant, *states, *captured)]
    return tf.function(loop, autograph=False).get_concrete_function(*specs)


def _call_instead(function: Any, node: Any, loop: Any) -> None:
    node.op = "StatefulPartitionedCall"
    node.ClearField("attr")
    node.attr["f"].func.name = loop.name
    node.attr["Tin"].list.type.extend(argument.type for argument in loop.input_arg)
    node.attr["Tout"].list.type.extend(argument.type for argument in loop.output_arg)

    def renamed(source: str) -> str:
        return source.replace(":components:", ":output:") if source.startswith(f"{node.name}:") else source

    for user in function.node_def:
        user.input[:] = map(renamed, list(user.input))
    function.ret.update({name: renamed(source) for name, source in function.ret.items()})
