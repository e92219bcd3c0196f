"""A GPU's trouble in a sentence or two."""

from gflow.model.gpus import KnownGpu, Probe, Suspicion
from gflow.model.text.references import format_ids
from gflow.model.text.units import format_span


def missing_gpu(gpu: KnownGpu) -> str:
    card = f"{gpu.uuid} ({gpu.model})" if gpu.model else gpu.uuid
    return (
        f"The card that was GPU {gpu.missing_from} is missing: {card}. To accept that, run gctl gpu forget {gpu.uuid}."
    )


def suspect_gpu(index: int, suspicion: Suspicion, now: float) -> str:
    if suspicion.prolog:
        return f"Here {suspicion.prolog}. The jobs of {suspicion.user} try other GPUs first."
    probe = {Probe.PASSED: " A probe found nothing wrong.", Probe.UNCLEAR: " No probe could run."}.get(
        suspicion.probe, ""
    )
    return (
        f"Jobs {format_ids(suspicion.jobs)} failed at once here while a like job ran elsewhere, so the jobs of"
        f" {suspicion.user} avoid it for {format_span(suspicion.until - now)}.{probe}"
        f" gctl gpu resume {index} ends that, and gctl gpu drain {index} closes it to everybody."
    )
