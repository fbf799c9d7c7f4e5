"""Times objdisc and its peers alternately. docs/performance.md has the commands, the method and the results."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

INTERFACE_PARTS = ("python", "worker", "predict", "extract", "submit")
PARTS = (*INTERFACE_PARTS, "trunk", "heads", "overhead", "train", "rerun", "kmeans", "scoring")
DEFAULT_PARTS = ",".join(part for part in PARTS if part != "submit")

SMALL_HEAD_COUNT = 20
LARGE_HEAD_COUNT = 4000
# The sizes at `--scale 1`.
KMEANS_VECTOR_COUNT = 1_000_000
KMEANS_CLUSTER_COUNT = 1000
SCORING_IMAGE_COUNT = 5000


def main(
    run_paths: Annotated[
        list[Path], Argument(help="Completed runs. heads, overhead, train and rerun use only the first.")
    ],
    image_directories: Annotated[list[Path], Option("--images", help="Directories of images.")],
    enlarged_directory: Annotated[
        Path | None, Option("--enlarged", help="A directory whose images are also timed at 12 megapixels.")
    ] = None,
    parts: Annotated[
        str, Option(help=f"Comma-separated, of {', '.join(PARTS)}. submit needs a Ray cluster on this machine.")
    ] = DEFAULT_PARTS,
    image_count: Annotated[int, Option("--count", help="Images per directory, with repeats if it has fewer.")] = 256,
    round_count: Annotated[int, Option("--rounds", help="Repetitions of each measurement.")] = 3,
    scale: Annotated[float, Option(help="The factor on the input sizes of kmeans and scoring.")] = 1,
) -> None:
    """Print the median time and the peak memory of each selected part."""
    selected_parts = parts.split(",")
    unknown_parts = set(selected_parts).difference(PARTS)
    if unknown_parts:
        raise typer.BadParameter(f"--parts must be among {', '.join(PARTS)}, got {min(unknown_parts)!r}")

    # Each measurement's process imports this module again, so a top-level import would add to its peak memory.
    from benchmarks import speed_stages
    from benchmarks.timing import run_in_new_process
    from objdisc.data.sources import list_images

    interface_names = [part for part in INTERFACE_PARTS if part in selected_parts]
    if interface_names:
        from benchmarks.speed_images import compare_interfaces

        for directory in image_directories:
            compare_interfaces(directory, run_paths, interface_names, image_count, round_count, should_enlarge=False)
        if enlarged_directory:
            compare_interfaces(
                enlarged_directory, run_paths, interface_names, image_count, round_count, should_enlarge=True
            )
    if "trunk" in selected_parts:
        from benchmarks.speed_models import measure_backbone_efficiency

        for run_path in run_paths:
            efficiency = run_in_new_process(measure_backbone_efficiency, run_path)
            print(f"{run_path.name}: the backbone reaches {efficiency:.0%} of the FLOP rate of a matmul")
    if "heads" in selected_parts:
        from benchmarks.speed_models import measure_head_count_slowdown

        images = list_images(image_directories[0])[: 2 * round_count + 1]
        slowdown = measure_head_count_slowdown(run_paths[0], images, SMALL_HEAD_COUNT, LARGE_HEAD_COUNT)
        print(f"{LARGE_HEAD_COUNT} clusters take {slowdown:.2f}x the time of {SMALL_HEAD_COUNT}")
    if "overhead" in selected_parts:
        print(f"Ray added {speed_stages.compute_ray_overhead(run_paths[0]):.1%} to extract")
    if "train" in selected_parts:
        speed_stages.print_training_time(run_paths[0], round_count)
    if "rerun" in selected_parts:
        speed_stages.print_rerun_time(run_paths[0], round_count)
    if "kmeans" in selected_parts:
        from benchmarks.speed_kmeans import compare_kmeans

        compare_kmeans(round(KMEANS_VECTOR_COUNT * scale), round(KMEANS_CLUSTER_COUNT * scale**0.5), round_count)
    if "scoring" in selected_parts:
        from benchmarks.speed_scoring import compare_scoring

        compare_scoring(round(SCORING_IMAGE_COUNT * scale), round_count)


if __name__ == "__main__":
    typer.run(main)
