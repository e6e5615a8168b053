"""Training curves as TensorBoard events."""

import contextlib
from collections import defaultdict
from pathlib import Path

from entangle.measure.training_curves import Curves, figures, mean_by_epoch

#: The library's own name would hold the host's, and the time.
EVENTS = "events.out.tfevents.0.entangle"


def write(run: Path, curves: Curves) -> None:
    """Writes one arm as a new run, whose steps are epochs.

    A tag such as `mean/test_loss` is the mean over the models, and `test_loss/3` is one model's.
    With several seeds, that is `test_loss/SEED/3`.
    """
    from tensorboardX.proto.event_pb2 import Event  # Slow to import.
    from tensorboardX.record_writer import RecordWriter

    events: dict[int, Event] = defaultdict(Event)
    numbers = (curves[name].tolist() for name in ("seed", "model") if name in curves)
    models = ["/".join(map(str, row)) for row in zip(*numbers, strict=True)]
    for column in figures(curves):
        for epoch, mean in zip(*mean_by_epoch(curves, column), strict=True):
            events[epoch].summary.value.add(tag=f"mean/{column}", simple_value=mean)
        rows = models, curves["epoch"].tolist(), curves[column].tolist()
        for model, epoch, value in zip(*rows, strict=True):
            events[epoch].summary.value.add(tag=f"{column}/{model}", simple_value=value)
    run.mkdir()
    # The library takes the start of a relative path, such as `s3:`, for a cloud.
    with contextlib.closing(RecordWriter(str(run.absolute() / EVENTS))) as writer:
        writer.write(Event(file_version="brain.Event:2").SerializeToString())
        for epoch, event in events.items():
            event.step = epoch
            writer.write(event.SerializeToString())
