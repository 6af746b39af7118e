"""Multi-node training under each launcher, simulated by two processes on the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import TINY_FIT_OPTIONS, read_checkpoint
from support.files import read_table


def configure_torchrun(node, port):
    options = "--nnodes=2", "--nproc_per_node=1", "--rdzv_backend=c10d", "--local_addr=127.0.0.1"
    return ["-m", "torch.distributed.run", *options, f"--rdzv_endpoint=127.0.0.1:{port}"], {}


def configure_slurm(node, port):
    job = {"JOB_ID": 7, "JOB_NAME": "fit", "NODELIST": "127.0.0.1", "NNODES": 2, "NTASKS": 2}
    task = {"NTASKS_PER_NODE": 1, "NODEID": node, "PROCID": node, "LOCALID": 0}
    variables = {f"SLURM_{name}": str(value) for name, value in (job | task).items()}
    return [], variables | {"MASTER_PORT": str(port)}


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
@pytest.mark.parametrize("configure_launcher", [configure_torchrun, configure_slurm])
def test_two_nodes_train_both_stages_and_write_one_run(manifest, configure_launcher):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [
        "-m",
        "brain_decoding",
        "fit",
        *TINY_FIT_OPTIONS["gcjepa"],
        f"--data.source={manifest}",
    ]
    command += ["--trainer.num_nodes=2", "--trainer.accelerator=cpu"]
    nodes = []
    for prefix, variables in (configure_launcher(node, port) for node in range(2)):
        environment = os.environ | variables | {"GLOO_SOCKET_IFNAME": "lo"}
        nodes.append(subprocess.Popen([sys.executable, *prefix, *command], env=environment))
    try:
        assert [node.wait(200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    (run_directory,) = Path("checkpoints/gcjepa").iterdir()
    for stage in (run_directory / "pretrain", run_directory):
        assert read_checkpoint(stage / "last.ckpt")["global_step"] == 3 * 2  # 3 * 3 on one node
    test_paths = read_table("logs/gcjepa/version_0/predictions.csv")["path"]
    assert len(test_paths) == test_paths.nunique() == 6
