"""How the engine is told of the signature of a module of experts."""

from __future__ import annotations

import json

import fp8d_engine
from fp8d.torch._local.layout import Layout
from fp8d.torch._local.signature import Signature
from fp8d.torch._steps import OPERANDS

# The numbers of a call's tensors. Each stack is followed by its scales, or by None.
_INPUT, _CHOICES, _WEIGHTS, _GATE_UP, _DOWN = 0, 1, 2, 3, 5


class ExpertsLayout(Layout):
    def _describe(self, signature: Signature, width: int, margin: int) -> fp8d_engine.Experts:
        [(_, options, activation)] = json.loads(signature.parts)
        self.gradients += [
            p and self._gradient(p.trainable, p.dtype, p.shape) for p in signature.parameters
        ]
        self.outputs = [self._add(signature.dtype, (-1, width))]
        grad_output = self._gradient(True, signature.dtype, (-1, width))
        self.grad_outputs = [] if grad_output is None else [grad_output]
        self.last_layers = [range(_GATE_UP, len(self.gradients))]
        options = fp8d_engine.Options(*options)
        stacks = (signature.parameters[number - 1] for number in (_GATE_UP, _DOWN))
        if not any(stack and stack.trainable for stack in stacks):  # As a plain layer's.
            options = options._replace(delayed_weight=False)
        return fp8d_engine.Experts(
            self.matrices,
            options,
            activation,
            experts=self.shapes[_DOWN][0],
            gate_up=self._stacked_layer(_GATE_UP),
            down=self._stacked_layer(_DOWN),
            input=_INPUT,
            choices=_CHOICES,
            weights=_WEIGHTS,
            output=self.outputs[0],
            grad_output=grad_output,
            grad_input=self.gradients[_INPUT],
            grad_weights=self.gradients[_WEIGHTS],
            records=signature.records,
            margin=margin,
        )

    def _stacked_layer(self, weight: int) -> fp8d_engine.StackedLayer:
        rows = self.shapes[weight][0] * len(OPERANDS)
        self.tables.append(self._add("e4m3", (rows, fp8d_engine.ROW_BYTES)))
        scales = weight + 1 if self.matrices[weight].dtype == "e4m3" else None
        return fp8d_engine.StackedLayer(self.tables[-1], weight, scales, self.gradients[weight])
