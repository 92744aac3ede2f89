"""Workers on an existing cluster: their nodes, their variables and their GPUs."""

import json
import os
import sys

import pytest
import torch

from mcore_trainer import initialize
from mcore_trainer.errors import InputError
from support.jobs import read_metrics, run_python, train_command
from support.processes import assert_loopback, files_with, watch

BY_TENSOR = "actor_rollout_ref.actor.megatron.tensor_model_parallel_size=2"
TOKEN = "hf_7c1d0e5b"
NAMES = ["NCCL_DEBUG", "NCCL_IB_HCA", "GLOO_SOCKET_IFNAME", "HF_TOKEN", "HF_HOME", "NCCL_HOSTID"]
# Each worker writes down its variables as it loads its model.
SPY = f"""
import json, os, sys
def note(event, args):
    if event == "open" and str(args[0]).endswith("config.json") and "RAY_RAYLET_PID" in os.environ:
        with open(os.environ["NOTES"] + "/" + str(os.getpid()), "w") as file:
            json.dump([os.environ.get(name) for name in {NAMES}], file)
if "RAY_RAYLET_PID" in os.environ:
    sys.addaudithook(note)
"""


@pytest.fixture(scope="module")
def joined(demo, tmp_path_factory):
    """The second node has a network card of its own, and the command has settings of its own."""
    folder = tmp_path_factory.mktemp("joined")
    settings = ["trainer.device=cpu", "trainer.nnodes=2", "trainer.total_training_steps=1"]
    command = train_command([*demo, *settings, BY_TENSOR], folder / "run")
    typed = {"NCCL_DEBUG": "INFO", "NCCL_IB_HCA": "mlx5_0", "GLOO_SOCKET_IFNAME": "lo"}
    typed |= {"HF_TOKEN": TOKEN, "HF_HOME": "/only/on/the/driver", "NCCL_HOSTID": "driver"}
    (folder / "notes").mkdir()
    (folder / "sitecustomize.py").write_text(SPY)
    (script := folder / "cluster.py").write_text(f"""
import os, shutil, subprocess
from mcore_trainer.workers.cluster import ray_cluster
os.environ.pop("HF_HOME", None)
with ray_cluster() as cluster:
    import ray
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    address = ray.get_runtime_context().gcs_address
    # With the first node's private home, token and switches.
    os.environ["HOME"], home = str(cluster.folder), os.environ["HOME"]
    os.environ |= {{"NCCL_DEBUG": "WARN", "NCCL_IB_HCA": "mlx5_3"}}
    ports = dict(node_manager_port=0, min_worker_port=0, max_worker_port=0)
    sizes = dict(num_cpus=1, num_gpus=0, object_store_memory=2**27, include_log_monitor=False)
    second = RayParams(gcs_address=address, dashboard_agent_listen_port=None, **ports, **sizes)
    node = Node(second, head=False)
    os.environ["HOME"] = home
    ray._private.services.wait_for_node(address, node.plasma_store_socket_name)
    os.environ |= {typed!r} | {{"RAY_ADDRESS": address}}
    subprocess.run({command!r}, check=True)
    assert len({{x["Address"]["NodeID"] for x in ray._private.state.actors().values()}}) == 2
    shutil.copytree(node.get_logs_dir_path(), "{folder}/logs", symlinks=True)
    node.kill_all_processes(check_alive=False)
""")
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder)]))
    # Or the workers' gloo would listen on the outward address, where nothing is passed on.
    own = {"PYTHONPATH": path, "NOTES": str(folder / "notes"), "GLOO_SOCKET_IFNAME": "lo"}
    watched = watch([sys.executable, script], **own)
    assert watched.code == 0
    return folder, watched


def test_a_job_joins_a_cluster_of_two_nodes(joined):
    folder, watched = joined
    assert_loopback(watched.addresses)
    assert read_metrics(folder / "run")[-1]["actor/grad_norm"] > 0


def test_the_commands_settings_reach_the_workers_and_a_nodes_own_hardware_stays(joined):
    notes = sorted((json.loads(x.read_text()) for x in (joined[0] / "notes").iterdir()), key=str)
    assert notes == [["INFO", card, "lo", TOKEN, None, None] for card in ("mlx5_0", "mlx5_3")]


def test_a_token_that_is_passed_on_reaches_no_file(joined):
    assert files_with("Host", joined[0] / "logs")
    assert not files_with(TOKEN, joined[0] / "logs", joined[0] / "run")


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("of_the_job", "NCCL_DEBUG NCCL_NVLS_ENABLE NCCL_IB_TIMEOUT HF_TOKEN HF_HUB_OFFLINE"),
        ("of_the_job", "PYTORCH_CUDA_ALLOC_CONF NVTE_FUSED_ATTN TORCH_NCCL_AVOID_RECORD_STREAMS"),
        ("of_the_job", "CUDA_DEVICE_MAX_CONNECTIONS MCORE_PATCHES_SKIP CUBLAS_WORKSPACE_CONFIG"),
        ("of_a_machine", "NCCL_SOCKET_IFNAME GLOO_SOCKET_IFNAME NCCL_IB_GID_INDEX UCX_NET_DEVICES"),
        ("of_a_machine", "HF_HOME HF_HUB_CACHE TRITON_CACHE_DIR NCCL_TOPO_FILE FI_PROVIDER"),
        (None, "CUDA_VISIBLE_DEVICES CUDA_HOME NCCL_HOSTID PATH HOME WANDB_API_KEY RAY_ADDRESS"),
    ],
)
def test_which_variables_are_passed_on(kind, names):
    from mcore_trainer.workers.environment import passed_on

    values = dict.fromkeys(names.split(), "1")
    for name, passed in passed_on(values)._asdict().items():
        assert passed == (values if name == kind else {})


@pytest.mark.parametrize(
    ("layout", "capability", "own", "expected"),
    [
        ({"tp": 2}, "9.0", None, "1"),
        ({"cp": 2}, "8.0", None, "1"),
        ({"tp": 2}, "9.0", "32", "32"),
        ({"tp": 2}, "10.0", None, None),
        ({"pp": 2, "ep": 2}, "9.0", None, None),
    ],
)
def test_cuda_gets_one_connection_where_mcore_asks_for_it(
    layout, capability, own, expected, monkeypatch, tmp_path
):
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {capability}\necho {capability}")
    tool.chmod(0o755)
    name = "CUDA_DEVICE_MAX_CONNECTIONS"
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv(name, own or "")
    if not own:
        monkeypatch.delenv(name)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    with pytest.raises((RuntimeError, InputError)):  # This process has its device and layout.
        initialize("cuda", **layout)
    assert os.environ.get(name) == expected


def test_workers_with_different_patches_stop_the_job():
    code = """
from mcore_trainer.workers.cluster import ray_cluster
with ray_cluster() as cluster:
    import ray
    from mcore_trainer.workers.group import check_agreement
    from mcore_trainer.workers.host import Host
    skips = [cluster.worker_environment | {"MCORE_PATCHES_SKIP": x} for x in ("", "all")]
    hosts = [ray.remote(Host).remote(environment, "cpu") for environment in skips]
    check_agreement(ray.get([host.report.remote() for host in hosts]))
"""
    errors = watch([sys.executable, "-c", code]).errors
    assert "Workers 0 and 1 differ in patch local_attention_packed: applied and skipped" in errors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("visible", "hides", "expected"),
    [
        ("5,3", False, "cuda:0 cuda:1"),
        (None, False, "cuda:0 cuda:1"),
        ("0,0", True, "cuda:0 cuda:0"),
    ],
)
def test_each_worker_takes_the_gpu_that_ray_gave_it(visible, hides, expected, demo, monkeypatch):
    """Ray is told that there are two GPUs, and the workers stop before they touch one."""
    code = f"""
import os
from mcore_trainer.config import read_config
from mcore_trainer.workers.cluster import ray_cluster
config = read_config(None, {demo!r} + ["{BY_TENSOR}"])
def device(host):
    from mcore_trainer import runtime
    def stop(device, **_):
        raise LookupError(device)
    runtime.join_ranks, runtime.initialize = lambda *_: None, stop
    try:
        host.start(str(folder / "store"), 0, 2, config, 1)
    except LookupError as error:
        return str(error), os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "unset")
with ray_cluster() as cluster:
    import ray
    from mcore_trainer.workers.group import WorkerGroup
    from mcore_trainer.workers.placement import Plan
    folder, workers = cluster.folder, WorkerGroup(cluster, Plan.of(config), config)
    devices, connections = zip(*ray.get([x.__ray_call__.remote(device) for x in workers._hosts]))
print(*sorted(devices), *connections)
"""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS", raising=False)
    environment = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 2}'}
    environment |= {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": str(int(not hides))}
    environment |= {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
    assert run_python(code, **environment).splitlines()[-1] == f"{expected} 1 1"
