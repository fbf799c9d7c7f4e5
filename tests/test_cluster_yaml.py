"""Guards on the cluster launcher's configuration. They need no cloud."""

import re

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from support.runs import PROJECT_DIRECTORY


@pytest.fixture(scope="module")
def config():
    """The configuration with the launcher's defaults filled in, as it would run."""
    return prepare_config(yaml.safe_load((PROJECT_DIRECTORY / "cluster.yaml").read_text()))


def test_config_passes_ray_schema(config):
    validate_config(config)
    assert all((PROJECT_DIRECTORY / source).is_file() for source in config["file_mounts"].values())


def test_nodes_install_the_locked_versions(config):
    (ray_version,) = re.findall(r"^ray==(.+)$", (PROJECT_DIRECTORY / "requirements.txt").read_text(), re.MULTILINE)
    assert config["docker"]["image"].startswith(f"rayproject/ray:{ray_version}-py314")
    for role in ("head", "worker"):
        assert "-r ~/requirements.txt" in config[f"{role}_setup_commands"][0]
    assert "latest" not in str(config)


def test_dashboard_needs_the_tunnel_and_the_token(config):
    assert config["auth_mode"] == "token"
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert "security_group" not in config["provider"]


def test_idle_cluster_has_no_gpu_node(config):
    head, gpu = config["available_node_types"].values()
    assert head["resources"] == {"CPU": 0}
    assert (gpu["min_workers"], gpu["node_config"]["InstanceMarketOptions"]) == (0, {"MarketType": "spot"})
