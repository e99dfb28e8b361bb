"""Calls a traced TensorFlow function from inside a TFF computation.

TFF traces in graph mode, where Keras's random layers cannot be seeded, and it forbids variables made outside
the computation. So the client's work is traced once, eagerly, and the computation lends it fresh variables.
"""

from typing import Any

import tensorflow as tf


def call_with_own_variables(function: Any, arguments: Any, assigned: list[tf.Variable]) -> Any:
    """Calls a concrete function with new variables in place of those that it captured.

    Args:
      function: The concrete function.
      arguments: Its arguments, nested as when it was traced.
      assigned: Variables that the function writes before it reads them. Others start at their current value.
    """
    # `function.variables` lacks those that are only written, or only used by handle.
    by_handle = {id(variable.handle): variable for variable in (*function.variables, *assigned)}
    written_first = {variable.ref() for variable in assigned}
    captures, ready = [], []
    for index, captured in enumerate(function.captured_inputs):
        variable = by_handle.get(id(captured))
        if variable is None:
            captures.append(tf.constant(captured._numpy()))
            continue
        handle = tf.raw_ops.VarHandleOp(dtype=variable.dtype, shape=variable.shape, shared_name=f"lent_{index}")
        if variable.ref() not in written_first:
            with tf.__internal__.eager_context.eager_mode():
                value = variable.numpy()
            ready.append(tf.raw_ops.AssignVariableOp(resource=handle, value=value))
        captures.append(handle)
    with tf.control_dependencies(ready):
        outputs = tf.raw_ops.StatefulPartitionedCall(
            args=[*tf.nest.flatten(arguments, expand_composites=True), *captures],
            f=function,
            Tout=[output.dtype for output in function.outputs],
        )
    for output, traced in zip(outputs, function.outputs, strict=True):
        output.set_shape(traced.shape)
    return tf.nest.pack_sequence_as(function.structured_outputs, outputs)
