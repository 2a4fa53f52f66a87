"""Translating an encoder into the steps that `interpreter.run_steps` executes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fusedindex.encoding.error_bounds import compute_max_column_norm
from fusedindex.encoding.projection import MIN_CENTRED_NORM, MIN_INPUT_NORM, Block, Hashes, View
from fusedindex.encoding.single import interpreter
from fusedindex.encoding.single.interpreter import TILE_WIDTH
from fusedindex.jit import allocate_aligned
from fusedindex.types import Array, Codes, Floats

_MAX_WEIGHTS_HOLDING_GIL = 1 << 19  # a call with this many takes some tens of microseconds
# Assigning these to a float64 array gives the same values as `Batch` reads.
_SUPPORTED_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQefd"))
_ACTIVATION_OPCODES = {"cosine": interpreter.COSINE, "softmax": interpreter.SOFTMAX}


class Program:
    """The steps of an encoder that has no landmarks or folded features.

    The steps operate on a float64 array, `memory`, which holds the features, then the projections,
    then intermediate values.
    """

    def __init__(
        self, widths: Mapping[str, int], parts: Sequence[Hashes], bounds: Mapping[str, Floats]
    ) -> None:
        builder = _ProgramBuilder(widths, parts, bounds)
        # Each feature's name, its slice of the memory, and its accepted shapes.
        self._inputs = [
            (name, slice(start, start + widths[name]), ((1, widths[name]), (widths[name],)))
            for name, start in builder.feature_addresses.items()
        ]
        input_count = sum(widths.values())
        n_bits = sum(part.n_bits for part in parts)
        self._projection_span = slice(input_count, input_count + n_bits)
        self._memory_size = builder.memory_size
        self._code_shape = 1, -(-n_bits // 8)

        weights = allocate_aligned(sum(matrix.nbytes for matrix in builder.matrices)).view(
            np.float32
        )
        np.concatenate(builder.matrices, out=weights)
        steps = np.array(builder.steps, np.int64)
        self._arguments = 0, steps, np.concatenate(builder.constants), weights, input_count
        self._kernel: Any = interpreter.run_steps
        if len(weights) <= _MAX_WEIGHTS_HOLDING_GIL:
            self._kernel = interpreter.run_steps.get_gil_holding_entry(0)

    def encode_item(self, features: Any, use_float32: bool) -> tuple[Codes, Floats] | None:
        """Return the code of `features`, and the memory for `get_inputs` and `get_projections`.

        With `use_float32`, float64 is used only if a bit is uncertain, so the projections are
        approximate. The result is None unless `features` is one valid item in NumPy arrays, and
        every bit is certain.
        """
        if type(features) is not dict:
            features = {self._inputs[0][0]: features}
        if len(features) != len(self._inputs):
            return None
        memory = np.zeros(self._memory_size)
        for name, span, shapes in self._inputs:
            array = features.get(name)
            if type(array) is not np.ndarray or array.shape not in shapes:
                return None
            if array.dtype not in _SUPPORTED_DTYPES:
                return None
            memory[span] = array
        code = np.empty(self._code_shape, np.uint8)
        if self._kernel(*self._arguments, memory, code, use_float32):
            return code, memory
        return self.encode_item(features, False) if use_float32 else None

    def get_inputs(self, memory: Floats) -> dict[str, Floats]:
        """Return the (1, n_columns) features in `memory`, clipped to the encoder's bounds."""
        return {name: memory[None, span] for name, span, _ in self._inputs}

    def get_projections(self, memory: Floats) -> Floats:
        """Return the (1, n_bits) float32 projections in `memory`."""
        return memory[None, self._projection_span].astype(np.float32)


class _ProgramBuilder:
    """Emits the steps of an encoder, and allocates their memory. An address is an index into it."""

    def __init__(
        self, widths: Mapping[str, int], parts: Sequence[Hashes], bounds: Mapping[str, Floats]
    ) -> None:
        self.steps: list[tuple[int, ...]] = []
        self.constants: list[Array] = []
        self.matrices: list[Array] = []
        self.feature_addresses: dict[str, int] = {}
        self._view_addresses: dict[View, int] = {}  # of the columns that are computed already
        self.memory_size = 0
        for name, width in widths.items():
            self.feature_addresses[name] = self.memory_size
            if name in bounds:
                self._emit_update(interpreter.CLIP, self.memory_size, width, bounds[name])
            self.memory_size += width

        target = self.memory_size  # the projections directly follow the features
        self._allocate_vector(sum(part.n_bits for part in parts))
        for part in parts:
            projections = self._emit_part(part)
            self._emit_update(interpreter.CHECK_MARGIN, projections, part.n_bits)
            self._emit_step(interpreter.COPY, projections, part.n_bits, target, part.n_bits)
            target += part.n_bits

    def _emit_part(self, part: Hashes) -> int:
        """Return the address of the projections of `part`."""
        outputs = self._emit_activations(part)
        if part.rotation is None:
            return outputs
        projections = self._emit_vector(np.array([term.bias for term in part.terms], float).sum(0))
        self._emit_product(outputs, part.rotation, projections)
        if (dither := part.dither) is not None:
            assert dither.rotation is not None
            self._emit_product(self._emit_activations(dither), dither.rotation, projections)
        return projections

    def _emit_activations(self, hashes: Hashes) -> int:
        """Return the address of the activated outputs of `hashes`."""
        outputs = self._emit_vector(hashes.offset)
        for block in hashes.blocks:
            self._emit_block(block, outputs)
        if hashes.activation != "none":
            self._emit_update(_ACTIVATION_OPCODES[hashes.activation], outputs, hashes.n_outputs)
        return outputs

    def _emit_block(self, block: Block, target: int) -> None:
        """Add the outputs of `block` to the vector at `target`."""
        inputs = self._allocate_vector(sum(len(view.centre) for view in block.views))
        target_address = inputs
        for view in block.views:
            size = len(view.centre)
            if view in self._view_addresses:
                source = self._view_addresses[view]
                self._emit_step(interpreter.COPY, source, size, target_address, size)
            else:
                self._emit_view(view, target_address)
                self._view_addresses[view] = target_address
            target_address += size
        if block.hidden is not None:
            units = self._emit_vector(block.hidden[-1])
            self._emit_product(inputs, block.hidden[:-1], units)
            self._emit_update(interpreter.RELU, units, len(block.weights))
            inputs = units
        self._emit_product(inputs, block.weights, target)

    def _emit_view(self, view: View, target: int) -> None:
        """Write the columns of `view` to `target`."""
        size = len(view.centre)
        self._emit_step(interpreter.COPY, self.feature_addresses[view.feature], size, target, size)
        if view.transform == "sqrt":
            self._emit_update(interpreter.SIGNED_SQRT, target, size)
        elif view.transform == "unit":
            self._emit_update(interpreter.NORMALIZE, target, size, [1, MIN_INPUT_NORM])
        moments = np.broadcast_arrays(view.centre, view.scale)
        self._emit_update(interpreter.STANDARDIZE, target, size, moments)
        if view.length:
            self._emit_update(interpreter.NORMALIZE, target, size, [view.length, MIN_CENTRED_NORM])

    def _allocate_vector(self, size: int) -> int:
        """Return the address of `size` new values.

        Their error bound precedes them. They are padded, since a product writes whole tiles.
        """
        address = self.memory_size + 1
        self.memory_size = address + size + -size % TILE_WIDTH
        return address

    def _emit_vector(self, values: Any) -> int:
        """Return the address of a new vector that is initialized to `values`."""
        address = self._allocate_vector(len(values))
        self._emit_update(interpreter.SET, address, len(values), values)
        return address

    def _emit_update(self, opcode: int, address: int, size: int, constants: ArrayLike = ()) -> None:
        """Emit a step whose source is also its target."""
        self._emit_step(opcode, address, size, address, size, constants=constants)

    def _emit_product(self, source: int, matrix: Floats, target: int) -> None:
        """Add the product of the vector at `source` and `matrix` to the vector at `target`."""
        row_count, column_count = matrix.shape
        gain = compute_max_column_norm(matrix)
        self._emit_step(
            interpreter.MULTIPLY, source, row_count, target, column_count, constants=gain
        )
        padded = np.pad(matrix, ((0, 0), (0, -column_count % TILE_WIDTH)))
        tiles = padded.reshape(row_count, -1, TILE_WIDTH).transpose(1, 0, 2)
        self.matrices.append(tiles.ravel())

    def _emit_step(self, *fields: int, constants: ArrayLike = ()) -> None:
        """Emit a step with `fields`: its opcode, and the address and size of source and target."""
        constant_offset = sum(map(len, self.constants))
        self.steps.append((*fields, constant_offset))
        self.constants.append(np.asarray(constants, np.float64).ravel())
