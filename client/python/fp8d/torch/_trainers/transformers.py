"""The callback for the Trainer of transformers."""

from __future__ import annotations

import functools
from typing import Any

import transformers

from fp8d.torch._experts.variants import is_experts
from fp8d.torch._tie import Tie, tie


class TrainerCallback(transformers.TrainerCallback):
    """Ties a converted model to the optimizer of a `Trainer`, or of one of TRL's trainers.

    The trainer's checkpoints then hold the scaling state, and a resumed run goes on from it.
    """

    _tie: Tie
    # The model, while it saves its experts as stacks.
    _stacked: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # No earlier event has the optimizer. A checkpoint's state waits in it for the tie.
        self._tie = tie(parts["model"], parts["optimizer"])
        # By default each expert is saved under a name of its own, and Trainer loads none of those.
        model = getattr(parts["model"], "_orig_mod", parts["model"])
        if isinstance(model, transformers.PreTrainedModel) and any(
            map(is_experts, model.modules())
        ):
            self._stacked = model
            vars(model)["save_pretrained"] = functools.partial(
                model.save_pretrained, save_original_format=False
            )

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._stacked is not None:
            del self._stacked.save_pretrained
            self._stacked = None

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # A checkpoint may follow a step that the scaler skipped.
        if getattr(parts["optimizer"], "scaler", None) is not None:
            self._tie._share_open_amaxes()
