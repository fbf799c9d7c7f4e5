"""Generate the golden fixtures with the code of the releases that introduced each format.

    python tests/golden/generate.py

It starts Ray, and takes the releases from this repository's history. Do not regenerate a fixture to make a test pass:
it stands for files that users have stored. Add a fixture when a format gets a new version.
"""

import csv
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

GOLDEN_DIRECTORY = Path(__file__).parent
# Runs identify an image by its absolute path and modification time, so both are fixed.
IMAGE_DIRECTORY = Path("/tmp/objdisc-golden")
MODIFICATION_TIME = 1_700_000_000
RELEASE_COMMITS = {"0.1.0": "43a7a92", "0.4.0": "22c1ab4", "0.6.0": "5c79649", "0.7.0": "2ff6a1c"}
OPEN_VOCABULARY_COMMIT = "14b33c9"  # the first with OWL-ViT in `general`
RUN_4_COMMIT = "25e2ec2"

SETTINGS = """
trunk: {grid: 16}
extract: {regions_per_image: 6}
detect: {regions_per_image: 8}
cluster: {count: 8}
"""
GENERAL_SETTINGS = """
trunk: {grid: 16}
extract: {regions_per_image: 6, min_score: 0}
detect: {regions_per_image: 8, min_score: 0}
cluster: {count: 4}
resources: {executor: local}
"""
TRAINING_SETTINGS = "base: {mosaics: [1], min_steps: 150, epochs: 1}\n"
REVIEW = """\
format: 1
names: {{4: "=nut"}}
merge:
  - [4, 5]
split: {{0: 2}}
reject: [2]
drop:
  - {{cluster: 1, image: "{image_id}", box: [{x1}, {y1}, {x2}, {y2}]}}
"""
MOVE_REVIEW = """\
format: 2
move:
  - {{cluster: 0, image: "{image_id}", box: [{x1}, {y1}, {x2}, {y2}], to: 1}}
min_score: {{2: 0.1}}
"""

DRAW_IMAGES = f"""
from pathlib import Path
from objdisc.data.scenes import write_scenes
write_scenes(Path("{IMAGE_DIRECTORY}"), labeled=12, discovery=16, heldout=3)
write_scenes(Path("{IMAGE_DIRECTORY}/more"), labeled=0, discovery=3, heldout=0, seed=1)
"""

# Prints the cache keys of fixed inputs, and the tensor keys of a file that is too large to store.
PRINT_KEYS = """
import json
from pathlib import Path
from objdisc.config import resolve
from objdisc.data.images import ImageFile
from objdisc.data.labeled import LabeledImage, LabeledObject
from objdisc.data.views import Tile, View
from objdisc.files import fingerprint
from objdisc.models.base_detector import BaseDetector
from objdisc.models.specialist import Specialist
from objdisc.models.trunk import Trunk
from objdisc.stages.inputs import Inputs
from objdisc.stages.plan import plan_on
from objdisc.stages.run_folder import RunFolder

files = [ImageFile(str(index), f"/data/it's ü/{index}.jpg", 1000 + index, 10**18 + index) for index in range(12)]
labeled = [LabeledImage(files[0], (LabeledObject("cat", (1.0, 2.5, 30.0, 40.0)),), (640.0, 480.0))]
keys = {"feature_cache": fingerprint("backbone", View(1, (Tile(labeled[0], (640, 480), True),), False))}
for preset in ("general", "challenge", "baseline"):
    for labels in (None, Path("labels")):
        settings, run = resolve({"preset": preset}), RunFolder(Path("/nonexistent"))
        plan = plan_on(Inputs(labeled=labels), labeled if labels else [], files[1:11], files[11:], settings, run)
        keys[f"{preset}, {'labeled' if labels else 'unlabeled'}"] = plan.keys
trunk = Trunk(resolve().trunk)
keys["full_cluster_tensors"] = list(Specialist(trunk, BaseDetector(trunk.widths, 20)).state_dict())
print(json.dumps(keys, indent=1))
"""


def run_python(release_directory, *arguments):
    environment = os.environ | {"PYTHONPATH": str(release_directory / "lib")}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def check_out_release(commit, directory):
    directory.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, "lib"], cwd=GOLDEN_DIRECTORY.parents[1])
    subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
    return directory


def write_archive(name, directory, packaged_checkpoint):
    """Archive `directory`. Copies of the packaged checkpoint become empty files, which the tests fill again."""
    for path in directory.rglob("base.safetensors"):
        if path.read_bytes() == packaged_checkpoint.read_bytes():
            path.write_bytes(b"")
    with tarfile.open(GOLDEN_DIRECTORY / f"{name}.tar.xz", "w:xz") as archive:
        archive.add(directory, ".")


def generate_run(release_directory, run_directory, settings, *options):
    config = run_directory.with_suffix(".yaml")
    config.write_text(settings)
    inputs = ["--images", IMAGE_DIRECTORY / "discovery", "--heldout", IMAGE_DIRECTORY / "heldout"]
    run_python(release_directory, "-m", "objdisc", "run", *inputs, "--config", config, "--out", run_directory, *options)
    return run_directory


def generate_run_3(release_directory, work_directory):
    """Archive a reviewed run with its images, of which one was renamed, one deleted and one held out."""
    images = shutil.copytree(IMAGE_DIRECTORY / "discovery", work_directory / "run-3/images")
    run = work_directory / "run-3/run"
    options = ["--images", images, "--heldout", images / "0.jpg"]
    generate_run(release_directory, run, SETTINGS + "resources: {executor: local}\n", *options)
    (images / "1.jpg").rename(images / "99.jpg")
    (images / "2.jpg").unlink()
    review = work_directory / "review.yaml"
    review.write_text("names: {4: nut}\n")
    run_python(release_directory, "-m", "objdisc", "review", run, review)
    for name in ("earlier", "logs"):
        shutil.rmtree(run / name)
    # With a detector of format 4 and a catalog of format 1.
    write_archive("run-3", run.parent, release_directory / "lib/objdisc/models/pretrained/general.safetensors")


def generate_general_run(work_directory):
    """Archive a run of the default preset with its images. A short built-in list keeps its query embeddings small."""
    release_directory = check_out_release(OPEN_VOCABULARY_COMMIT, work_directory / "general")
    (release_directory / "lib/objdisc/models/open_vocabulary/everyday.txt").write_text("star\nball\nflower\ntriangle\n")
    project = work_directory / "general-run"
    (project / "images").mkdir(parents=True)
    for index in range(4):
        shutil.copy2(IMAGE_DIRECTORY / f"discovery/{index}.jpg", project / "images")
    heldout = shutil.copy2(IMAGE_DIRECTORY / "heldout/0.jpg", project / "heldout.jpg")
    options = ["--images", project / "images", "--heldout", heldout]
    generate_run(release_directory, project / "run", GENERAL_SETTINGS, *options)
    shutil.rmtree(project / "run/logs")
    write_archive("general-run", project, release_directory / "lib/objdisc/models/pretrained/general.safetensors")


def generate_run_4(work_directory):
    """Archive that run after a review with a move and a score cut-off."""
    release_directory = check_out_release(RUN_4_COMMIT, work_directory / "0.8.0")
    project = work_directory / "run-4"
    shutil.unpack_archive(GOLDEN_DIRECTORY / "general-run.tar.xz", project)
    with (project / "run/discovery.csv").open() as file:
        moved_row = next(row for row in csv.DictReader(file) if row["cluster_id"] == "0")
    review = work_directory / "move.yaml"
    review.write_text(MOVE_REVIEW.format(**moved_row))
    run_python(release_directory, "-m", "objdisc", "review", project / "run", review)
    for name in ("earlier", "logs"):
        shutil.rmtree(project / "run" / name)
    write_archive("run-4", project, release_directory / "lib/objdisc/models/pretrained/general.safetensors")


def main(work_directory):
    releases = {name: check_out_release(commit, work_directory / name) for name, commit in RELEASE_COMMITS.items()}
    latest = releases["0.6.0"]
    checkpoint = latest / "lib/objdisc/bases/general.safetensors"

    shutil.rmtree(IMAGE_DIRECTORY, ignore_errors=True)
    run_python(latest, "-c", DRAW_IMAGES)
    for path in IMAGE_DIRECTORY.rglob("*"):
        os.utime(path, (MODIFICATION_TIME, MODIFICATION_TIME))
    write_archive("images", IMAGE_DIRECTORY, checkpoint)
    (GOLDEN_DIRECTORY / "keys.json").write_text(run_python(latest, "-c", PRINT_KEYS))

    run = generate_run(latest, work_directory / "run-2", SETTINGS)
    with (run / "discovery.csv").open() as file:
        dropped_row = next(row for row in csv.DictReader(file) if row["cluster_id"] == "1")
    (GOLDEN_DIRECTORY / "review-1.yaml").write_text(REVIEW.format(**dropped_row))
    run_python(latest, "-m", "objdisc", "review", run, GOLDEN_DIRECTORY / "review-1.yaml")
    names = work_directory / "names.txt"
    names.write_text("star\nball | circle\nflower\ntriangle\n")
    run_python(latest, "-m", "objdisc", "name", run, "--vocabulary", names)
    write_archive("run-2", run, checkpoint)  # with a detector of format 3 and suggestions of format 1

    run = generate_run(releases["0.4.0"], work_directory / "run-1", SETTINGS)
    write_archive("run-1", run, checkpoint)  # with a detector of format 2

    labels = ["--labeled", IMAGE_DIRECTORY / "labeled"]
    run = generate_run(releases["0.1.0"], work_directory / "first-run", SETTINGS + TRAINING_SETTINGS, *labels)
    for path in run.glob("stages/*/**/*.safetensors"):
        path.unlink()  # more copies of the trained weights, 3.6 MB each
    write_archive("first-run", run, checkpoint)  # with a detector of format 1

    generate_run_3(releases["0.7.0"], work_directory)
    generate_general_run(work_directory)
    generate_run_4(work_directory)

    output = work_directory / "open-vocabulary"
    run_python(latest, "-m", "objdisc", "bake", "--vocabulary", names, "--rows-only", "--out", output / "vocabulary")
    query = ["--vocabulary", output / "vocabulary", "--index", output / "index", "--out", output / "detections.csv"]
    run_python(latest, "-m", "objdisc", "find", IMAGE_DIRECTORY / "heldout/0.jpg", *query)
    write_archive("open-vocabulary", output, checkpoint)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
