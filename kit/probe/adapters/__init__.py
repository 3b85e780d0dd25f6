"""Adds what a training framework knows: the epoch, the step, the hook, and the logged values."""

from .accelerate import ACCELERATE
from .fabric import FABRIC
from .fsdp import FSDP
from .hugging_face import HUGGING_FACE
from .lightning import LIGHTNING
from .pipelining import PIPELINING
from .pytorch import PYTORCH
from .torchmetrics import TORCHMETRICS

# A framework comes before those that it is built on.
ADAPTERS = (HUGGING_FACE, ACCELERATE, LIGHTNING, FABRIC, TORCHMETRICS, PIPELINING, FSDP, PYTORCH)
