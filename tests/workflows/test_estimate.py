import re
import time

import pytest

from support.cli import invoke_cli
from support.components import OutlineGenerator, install_color_components
from support.runs import IN_PROCESS, STAGE_NAMES, write_run_inputs

SECONDS_PER_IMAGE = 60


def test_estimate_extrapolates_from_a_sample_and_leaves_no_file(tmp_path, monkeypatch):
    """Each image advances a simulated clock by a minute, so the real time is negligible."""
    install_color_components(monkeypatch)
    processed_indices = []
    generate_proposals = OutlineGenerator.generate_proposals
    get_real_time = time.monotonic

    def count_and_generate(generator, batch):
        processed_indices.extend(item.index for item in batch.items)
        return generate_proposals(generator, batch)

    monkeypatch.setattr(OutlineGenerator, "generate_proposals", count_and_generate)
    monkeypatch.setattr(time, "monotonic", lambda: get_real_time() + SECONDS_PER_IMAGE * len(processed_indices))
    options = write_run_inputs(tmp_path, IN_PROCESS, labeled_count=0, discovery_count=160, heldout_count=48)

    printed = invoke_cli("run", *options, "--out", tmp_path / "run", "--estimate").stdout

    lines = {line.split()[0]: line.split()[1] for line in printed.splitlines()}
    assert list(lines) == [*STAGE_NAMES, "report", "Time:", "Memory:", "Disk:"]
    assert len(processed_indices) == 64 + 32
    assert [float(lines["extract"]), float(lines["detect"])] == pytest.approx([160, 48], abs=2)
    assert float(re.search(r"Memory: (\S+)", printed)[1]) > 0.1
    assert not list((tmp_path / "run").iterdir())
