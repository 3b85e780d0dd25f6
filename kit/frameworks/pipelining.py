"""What the frames and errors of torch.distributed.pipelining say."""

from ..model.purposes import Purpose

STEP = Purpose(
    "framework",
    "pipeline step",
    "running a step of the pipeline",
    "call schedule.step() on every stage, equally often: the first passes the inputs, and the last the target",
)
EVALUATION = Purpose(
    "framework",
    "pipeline evaluation",
    "evaluating through the pipeline",
    "call schedule.eval() on every stage: the first passes the inputs, and the last gets the result",
)
SCHEDULES = (STEP, EVALUATION)
PURPOSES = ((r"/pipelining/schedules\.py:eval$", EVALUATION), (r"torch/distributed/pipelining/", STEP))
SAME_SCHEDULE = "give every stage the same schedule, with the same n_microbatches"
SAME_SHAPES = "a stage's buffers keep the shapes of the first step: pad every batch to those, and pass drop_last=True"
# Older versions fail on a missing target with a TypeError, which only its last frame tells from any other.
ERRORS = (
    (
        r"target required for last stage|:_maybe_compute_loss\n.*NoneType",
        "pass target= to schedule.step() on the last stage, which computes the loss: the first takes only the inputs",
    ),
    (r"/pipelining/.*\n.*(shape|dtype).*mismatch|/pipelining/.*\n.*mismatch.*(shape|dtype)", SAME_SHAPES),
)
