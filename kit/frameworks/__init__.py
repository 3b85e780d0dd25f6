"""What the diagnosis knows of torch and of each framework. No module here imports the framework that it describes."""

from .accelerate import ACCELERATE
from .checkpoint import CHECKPOINT
from .deepspeed import DEEPSPEED
from .fabric import FABRIC
from .fsdp import FSDP
from .hugging_face import HUGGING_FACE
from .lightning import LIGHTNING
from .pipelining import PIPELINING
from .pytorch import PYTORCH

# A framework comes before those that it is built on.
FRAMEWORKS = (PIPELINING, HUGGING_FACE, LIGHTNING, FABRIC, ACCELERATE, DEEPSPEED, CHECKPOINT, FSDP, PYTORCH)
# The one whose logging is audited, and is replaced by the fixed backend.
AUDITED = LIGHTNING
