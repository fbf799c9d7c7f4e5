"""`runbooks/iam.yaml` against the requests of Ray's AWS node provider, on moto.

moto does not enforce `iam:PassRole`, resource ARNs or tag conditions for EC2, so these tests compare them directly.
"""

import boto3
import pytest
import yaml
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler._private.util import prepare_config

from support.runbooks import find_cloud_commands, get_option_value
from support.runs import PROJECT_DIRECTORY

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def config(s3_server, tmp_path_factory):
    """`cluster.yaml` as the head gets it, after the runbook's CloudFormation step."""
    (command,) = find_cloud_commands("cloudformation deploy", "s3://photos")
    parameter_name, parameter_value = get_option_value(command, "--parameter-overrides").split("=")
    boto3.client("cloudformation", get_option_value(command, "--region")).create_stack(
        StackName=get_option_value(command, "--stack-name"),
        TemplateBody=(PROJECT_DIRECTORY / get_option_value(command, "--template-file")).read_text(),
        Parameters=[{"ParameterKey": parameter_name, "ParameterValue": parameter_value}],
        Capabilities=[get_option_value(command, "--capabilities")],
    )
    image_id = boto3.client("ec2", get_option_value(command, "--region")).describe_images()["Images"][0]["ImageId"]
    config = yaml.safe_load((PROJECT_DIRECTORY / "cluster.yaml").read_text().replace("YOUR_AMI", image_id))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))  # the launcher writes an SSH key there
        return AWSNodeProvider.bootstrap_config(prepare_config(config))


def get_role(config, node_type):
    profile_name = config["available_node_types"][node_type]["node_config"]["IamInstanceProfile"]["Name"]
    (role,) = boto3.client("iam").get_instance_profile(InstanceProfileName=profile_name)["InstanceProfile"]["Roles"]
    return role


def list_statements(role, action_prefix=""):
    """Return the statements of the role's policies that have an action with this prefix."""
    policies = boto3.resource("iam").Role(role["RoleName"]).attached_policies.all()
    statements = [statement for policy in policies for statement in policy.default_version.document["Statement"]]
    return [item for item in statements if any(action.startswith(action_prefix) for action in item["Action"])]


def test_head_may_make_exactly_the_requests_of_its_autoscaler(config):
    provider = AWSNodeProvider(config["provider"], config["cluster_name"])
    requested_actions = set()
    for resource in (provider.ec2, provider.ec2_fail_fast):
        resource.meta.client.meta.events.register(
            "before-call", lambda model, **_: requested_actions.add(f"ec2:{model.name}")
        )

    provider.create_node(config["available_node_types"]["gpu"]["node_config"], {"ray-node-type": "worker"}, 1)
    (node_id,) = provider.non_terminated_nodes({})
    provider.set_node_tags(node_id, {"ray-node-status": "up-to-date"})
    cluster_tag = provider.node_tags(node_id)["ray-cluster-name"]
    provider.terminate_nodes([node_id])

    statements = list_statements(get_role(config, "head"), "ec2:")
    assert {action for statement in statements for action in statement["Action"]} == requested_actions
    for statement in statements:
        if statement["Resource"] == "arn:aws:ec2:*:*:instance/*":
            assert statement["Condition"]["StringEquals"] in [
                {"aws:RequestTag/ray-cluster-name": cluster_tag},
                {"aws:ResourceTag/ray-cluster-name": cluster_tag},
                {"ec2:CreateAction": "RunInstances"},
            ]


def test_head_may_pass_only_the_workers_role(config):
    (statement,) = list_statements(get_role(config, "head"), "iam:PassRole")

    assert statement["Resource"] == get_role(config, "gpu")["Arn"] != get_role(config, "head")["Arn"]


def test_nodes_may_use_only_the_runs_bucket(config):
    worker_statements = list_statements(get_role(config, "gpu"))

    assert {item["Resource"] for item in worker_statements} == {"arn:aws:s3:::photos", "arn:aws:s3:::photos/*"}
    assert list_statements(get_role(config, "head"), "s3:") == worker_statements
    assert "IamInstanceProfile" not in config["head_node"]  # the launcher's own role would reach every bucket
