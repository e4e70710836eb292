"""Recording a command's results, and showing them."""

import json
from dataclasses import asdict
from pathlib import Path

from detectron2.utils import comm

from sfod.engine.run import MODEL_FILE
from sfod.files import write_text
from sfod.progress import console, show
from sfod.report.page import REPORT_FILE, RunSummary, write_page
from sfod.report.results import Results, class_table, record, score_table
from sfod.verdict import VERDICT_FILE, Verdict


def publish(folder: Path, results: Results, run: RunSummary | None = None) -> Results:
    """Record and print results. A training run's own page is never replaced by a later score's."""
    if comm.is_main_process():
        everything = record(folder, results)
        taken = run is None and (folder / MODEL_FILE).exists() and (folder / REPORT_FILE).exists()
        page = folder / ("evaluation.html" if taken else REPORT_FILE)
        write_page(page, everything, run)
        if run and run.candidates:
            show("The guard's candidates, scored without labels", run.candidates)
        for name, result in results.items():
            show(
                f"{name}, {result['protocol']['images']} images",
                score_table(result, most_classes=20),
            )
        if run and run.behaviour and not results:
            show("On a sample of the images, without labels", run.behaviour[:12])
        if run and run.verdict:
            _publish_verdict(folder, run.verdict)
        console.print(f"\nReport: {page}")
    comm.synchronize()
    return results


def _publish_verdict(folder: Path, verdict: Verdict) -> None:
    text = json.dumps(asdict(verdict), indent=1, ensure_ascii=False)
    write_text(folder / VERDICT_FILE, f"{text}\n")
    if verdict.classes and verdict.decision != "keep_source":
        show("By class", class_table(verdict)[:21])
    console.print(f"\nVerdict: {verdict.headline}.", style="bold")
    for reason in verdict.reasons:
        console.print(f"- {reason}")
