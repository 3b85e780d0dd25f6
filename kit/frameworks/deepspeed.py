"""DeepSpeed, of which only the launcher is known."""

from .framework import Framework

DEEPSPEED = Framework(name="DeepSpeed", launcher=r"deepspeed/launcher/")
