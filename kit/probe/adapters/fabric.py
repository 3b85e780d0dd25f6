"""Lightning Fabric, whose hardware is chosen as a Trainer's is."""

from .adapter import Adapter
from .lightning import REMAKES_LOADERS, SAMPLED_ROWS, follow_hardware_options

_PACKAGES = ("lightning.fabric", "lightning_fabric")
FABRIC = Adapter(
    on_import=dict.fromkeys(_PACKAGES, follow_hardware_options),
    packages=_PACKAGES,
    loggers={f"{package}.fabric": ("Fabric", "log_dict") for package in _PACKAGES},
    sampled_rows=SAMPLED_ROWS,
    remakes_loaders_in=REMAKES_LOADERS,
)
