"""Plans that build on a finished run and keep its cluster ids: for added images, or for a review."""

from collections.abc import Sequence
from dataclasses import replace

from objdisc.data.image_ids import assign_unused_ids
from objdisc.data.images import ImageRecord
from objdisc.data.manifest import read_manifest
from objdisc.data.sources import list_images
from objdisc.errors import InputError
from objdisc.pipeline.plan import ParentRun, Plan
from objdisc.pipeline.planner import assign_stage_keys
from objdisc.review.membership import RegionLocator, resolve_membership_changes
from objdisc.review.schema import Review
from objdisc.run_store.completed_run import CompletedRun
from objdisc.run_store.directory import RunDirectory
from objdisc.run_store.images import RunImages
from objdisc.run_store.inputs import InputReader, RunInputs
from objdisc.run_store.record import ImageChanges, RunRecord
from objdisc.run_store.regions import RegionReader, list_increments
from objdisc.storage.artifacts import ArtifactDirectory
from objdisc.storage.paths import StoragePath


def plan_incremental_run(plan: Plan) -> Plan:
    """Return a plan that builds on the recorded run if only its images have changed, or if it was built on before.

    Otherwise return `plan`, which starts from scratch.

    Raises:
        InputError: if starting from scratch would lose a review.
    """
    record = plan.run.read_record()
    _require_no_teacher(plan.run, record)
    directories = plan.run.get_recorded_directories(record)
    if "cluster" not in directories:
        return plan
    if plan.directories["extract"] == directories["extract"] and not record.is_continued:
        return plan

    manifest = plan.run.read_manifest(record)
    located = RunImages.from_listing(manifest, plan.images, plan.catalog)
    parent = ParentRun(record, directories, len(manifest))
    conflict = _find_reuse_conflict(plan, parent, located)
    keeps_clusters = replace(plan, parent=parent).keeps_parent_clusters
    if record.review_state.is_empty:
        missing_count = len(located.changes.missing_indices)
        # New clusters must not be learnt from images that are gone.
        if conflict or missing_count > (len(manifest) / 2 if keeps_clusters else 0):
            return plan
    elif conflict or not keeps_clusters:
        raise InputError(
            f"{conflict or 'the settings of `cluster` have changed'}, and new clusters would lose the review of "
            f"{plan.run.path}; choose another --out, `objdisc undo` the review, or `objdisc add` images to it as it is"
        )
    plan = replace(plan, parent=parent, labeled_images=[], review_state=record.review_state)
    new_images = assign_unused_ids(located.new_images, located.available_images.values())
    return assign_stage_keys(_with_images(plan, located, new_images))


def plan_addition(run: RunDirectory, sources: Sequence[StoragePath]) -> Plan:
    """Plan to add the images of `sources` that a finished run lacks."""
    _require_no_teacher(run, run.read_record())
    completed = CompletedRun.load(run.path)
    plan = _restore_plan(run, completed)
    located = completed.locate_images(sources)  # images of the run may have been moved there
    heldout_path = plan.inputs.heldout if plan.inputs.heldout and plan.inputs.heldout.exists() else None
    reader = InputReader(replace(plan.inputs, heldout=heldout_path), None, plan.catalog, plan.heldout_images)
    images = [*located.available_images.values()]
    for source in sources:
        images = reader.append_source(images, source)
    problems = list(dict.fromkeys([*plan.input_problems, *reader.problems]))
    plan = replace(plan, inputs=plan.inputs.with_added_images(sources), input_problems=problems)
    return assign_stage_keys(_with_images(plan, located, images[len(located.available_images) :]))


def plan_review(run: RunDirectory, review: Review) -> Plan:
    """Plan to apply `review` to a finished run."""
    completed = CompletedRun.load(run.path)
    plan = _restore_plan(run, completed)
    if review.run not in (None, *completed.cluster_result.clustering_history):
        raise InputError(f"the review was made on other clusters than those of {run.path}")
    clusters = completed.open_cluster_store()
    default_names = clusters.read_default_names(completed.base_result.class_names)
    review_state = plan.review_state.apply_review(review, default_names)
    # The review names the images as the report showed them.
    images = dict(enumerate(completed.manifest)) | completed.recorded_images.available_images
    assignments = clusters.read_assignments()
    extract_directory = completed.stage_directories["extract"]
    locator = RegionLocator(assignments, images, lambda: RegionReader(extract_directory).read_scores(assignments))
    review_state, changes = resolve_membership_changes(plan.review_state, review_state, locator, default_names)
    located = completed.locate_images(is_required=not changes.is_empty)  # only changed clusters need new crops
    if located.available_images:
        plan = _with_images(plan, located, [])
    return assign_stage_keys(replace(plan, review_state=review_state, membership_changes=changes))


def _restore_plan(run: RunDirectory, completed: CompletedRun) -> Plan:
    """Rebuild the recorded plan, without keys. It reads neither the labels nor the unlabeled images."""
    record = completed.record
    if not _has_usable_working_files(completed.stage_directories):
        raise InputError(f"the working files of {run.path} are missing; `objdisc reduce` rebuilds them")
    completed.open_cluster_store()
    spec = record.get_extractor_spec()
    spec.verify_weights()
    inputs = RunInputs.from_record(record)
    heldout_images = read_manifest(completed.stage_directories["detect"].path)
    if not heldout_images:  # format 2 stored no such manifest
        heldout_images = InputReader(inputs, record.settings.limit, completed.catalog).read_heldout_images()
    return Plan(
        run=run,
        inputs=inputs,
        settings=record.settings,
        extractor_spec=spec,
        images=completed.recorded_images.images,
        heldout_images=heldout_images,
        image_changes=record.image_changes,
        input_problems=record.input_problems,
        catalog=completed.catalog,
        parent=ParentRun(record, completed.stage_directories, len(completed.manifest)),
        review_state=record.review_state,
    )


def _with_images(plan: Plan, located: RunImages, new_images: Sequence[ImageRecord]) -> Plan:
    """Return `plan` for the parent run's images as they are now, followed by `new_images`."""
    new_images = [replace(image, origin=None) for image in new_images]
    plan.catalog.add_origins("unlabeled", new_images)
    changes = located.changes
    if new_images:  # they get a new manifest, which has the current ids
        changes = ImageChanges(missing_indices=changes.missing_indices)
    return replace(plan, images=[*located.images, *new_images], image_changes=changes)


def _require_no_teacher(run: RunDirectory, record: RunRecord) -> None:
    if record.stages.cluster and record.stages.cluster.teacher:
        raise InputError(f"{run.path} was made by `objdisc teach`; run that again, or choose another directory")


def _find_reuse_conflict(plan: Plan, parent: ParentRun, located: RunImages) -> str | None:
    """Return the reason why the parent run's regions cannot be reused, if there is one."""
    if plan.directories["base"] != parent.directories["base"]:
        return "the labels or the settings of `base` have changed"
    parent_settings = parent.record.settings
    for name in ("extract", "self_training", "limit"):
        if getattr(plan.settings, name) != getattr(parent_settings, name):
            return f"the setting `{name}` has changed"
    if plan.extractor_spec.get_embedder_key_inputs() != parent.record.get_extractor_spec().get_embedder_key_inputs():
        return "the setting `embedder` has changed"
    if not _has_usable_working_files(parent.directories):
        return "the working files cannot be read"
    if not located.images:
        return "the list of images cannot be read"
    if not located.available_images:
        return f"none of the run's images is in {plan.inputs.images}"
    missing_images = [located.images[index] for index in located.changes.missing_indices]
    if missing_images and plan.inputs.heldout:
        heldout = RunImages.from_listing(missing_images, list_images(plan.inputs.heldout), plan.catalog)
        if heldout.available_images:
            return f"the run was trained on {len(heldout.available_images)} images that are in --heldout"
    return None


def _has_usable_working_files(directories: dict[str, ArtifactDirectory]) -> bool:
    required = [directories["base"], *list_increments(directories["extract"]), directories["cluster"]]
    return all(directory.is_complete() for directory in required)
