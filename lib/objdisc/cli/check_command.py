"""The `check` command."""

import json
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Option

from objdisc.cli.options import PathOrUri, parse_optional_path
from objdisc.errors import InputError
from objdisc.workflows.check import CheckResult, check_inputs

app = typer.Typer()


@app.command()
def check(
    labeled: Annotated[PathOrUri | None, Option(help="COCO, VOC or YOLO labels, as for `run`.")] = None,
    images: Annotated[PathOrUri | None, Option(help="A directory of unlabelled images.")] = None,
    coco: Annotated[PathOrUri | None, Option(help="A COCO file to write, of the labels as they were read.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """List what a run would read, skip and correct. Exits with 1 if the run would stop."""
    result = check_inputs(parse_optional_path(labeled), parse_optional_path(images), parse_optional_path(coco))
    print(_format_json(result) if as_json else _format_text(result, has_images=bool(images)))
    if result.errors:
        raise InputError("; ".join(result.errors))


def _format_json(result: CheckResult) -> str:
    content = {
        "format": result.format_name,
        "labeled_images": len(result.labeled_images),
        "classes": result.count_boxes(),
        "images": result.image_count,
        "problems": [asdict(problem) for problem in result.problems],
        "errors": result.errors,
    }
    return json.dumps(content, indent=2)


def _format_text(result: CheckResult, has_images: bool) -> str:
    lines = [str(problem) for problem in result.problems]
    if result.format_name:
        box_counts = result.count_boxes()
        lines.append(f"Format: {result.format_name}")
        lines.append(f"Labelled images: {len(result.labeled_images)}")
        lines.append(f"Boxes: {sum(box_counts.values())}")
        lines += [f"{count:8} {name}" for name, count in box_counts.items()]
    if has_images:
        lines.append(f"Unlabelled images: {result.image_count}")
    lines.append(f"Problems: {len(result.problems)}")
    return "\n".join(lines)
