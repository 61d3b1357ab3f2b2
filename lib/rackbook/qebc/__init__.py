"""How fast is quantized embedding lookup, and how fast could it be?"""

from typing import TYPE_CHECKING

from rackbook.lazy import exports

if TYPE_CHECKING:
    from rackbook.qebc.accelerated import accelerate

__all__ = ["accelerate"]
__getattr__ = exports(__name__, accelerate="accelerated")
