"""Validating a run's inputs and computing its stage keys, before any work starts."""

from dataclasses import replace

from objdisc.config import Settings
from objdisc.data.annotations import AnnotatedImage
from objdisc.data.images import ImageRecord
from objdisc.errors import InputError
from objdisc.models.spec import ExtractorSpec, get_model_eligibility, validate_backbones
from objdisc.pipeline.plan import Plan, TeacherPredictions
from objdisc.pipeline.stages import STAGES
from objdisc.run_store.directory import RunDirectory
from objdisc.run_store.inputs import InputReader, RunInputs
from objdisc.storage.hashing import compute_cache_key, compute_file_digest


def build_plan(inputs: RunInputs, settings: Settings, run: RunDirectory) -> Plan:
    """List the images, read the labels, and plan a run from scratch."""
    validate_backbones(settings)
    eligibility = get_model_eligibility(settings)
    if settings.preset == "challenge" and not eligibility.is_eligible:
        raise InputError(f"the challenge preset refuses these weights: {eligibility.reasons[0]}")
    catalog = run.read_catalog(run.read_manifest(run.read_record()))
    reader = InputReader(inputs, settings.limit, catalog)
    images = reader.read_unlabeled_images()
    heldout_images = reader.read_heldout_images()
    plan = build_plan_from_images(inputs, settings, run, reader.read_labeled_images(), images, heldout_images)
    return assign_stage_keys(replace(plan, catalog=catalog, input_problems=list(dict.fromkeys(reader.problems))))


def build_plan_from_images(
    inputs: RunInputs,
    settings: Settings,
    run: RunDirectory,
    labeled_images: list[AnnotatedImage],
    images: list[ImageRecord],
    heldout_images: list[ImageRecord],
) -> Plan:
    """Plan a run from scratch on the given images, without keys."""
    max_region_count = len(images) * settings.extract.regions_per_image
    if images and (settings.cluster.count or 0) > max_region_count:
        raise InputError(
            f"{len(images)} images give at most {max_region_count} regions, "
            f"fewer than {settings.cluster.count} clusters"
        )
    return Plan(
        run=run,
        inputs=inputs,
        settings=settings,
        extractor_spec=ExtractorSpec.from_settings(settings),
        images=images,
        heldout_images=heldout_images,
        labeled_images=labeled_images,
    )


def assign_stage_keys(plan: Plan) -> Plan:
    """Return the plan with its keys and directories. Each key hashes the one before it and the stage's inputs.

    A run with a parent cannot be rebuilt from its inputs. It keeps the parent's directories up to the first stage that
    changes, and chains the remaining keys from the names of those directories.
    """
    parent = plan.parent
    parent_directories = parent.directories if parent else {}
    reusable_names = {
        name: directory.path.name for name, directory in parent_directories.items() if directory.is_complete()
    }
    keys = {}
    previous_key = ""
    for stage in STAGES:
        if parent and not previous_key and stage.name in reusable_names and stage.is_unchanged(plan, parent):
            keys[stage.name] = reusable_names[stage.name]
            continue
        predecessor = reusable_names if parent and not previous_key else previous_key
        previous_key = compute_cache_key(predecessor, stage.revision, stage.get_key_inputs(plan))
        keys[stage.name] = previous_key
    return replace(plan, keys=keys).resolve_directories()


def add_teacher(plan: Plan, teacher: TeacherPredictions) -> Plan:
    """Return a plan whose clusters come from `teacher`. It shares `base` and `extract` with `plan`."""
    teacher_inputs = (teacher.model_name, teacher.class_names, compute_file_digest(teacher.path))
    stage_names = list(plan.keys)
    affected_names = stage_names[stage_names.index("cluster") :]
    keys = plan.keys | {name: compute_cache_key(plan.keys[name], teacher_inputs) for name in affected_names}
    return replace(plan, teacher=teacher, keys=keys).resolve_directories()
