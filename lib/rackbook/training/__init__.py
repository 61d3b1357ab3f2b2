"""How fast is a training step, here and at other scales? Measured with torch, and forecast."""

from typing import TYPE_CHECKING

from rackbook.lazy import exports

if TYPE_CHECKING:
    from rackbook.training.findings import answer, explain
    from rackbook.training.forecast import message_times, predict_step, step_parts
    from rackbook.training.measuring import measure
    from rackbook.training.spec import Training

__all__, __getattr__, __dir__ = exports(__name__)
