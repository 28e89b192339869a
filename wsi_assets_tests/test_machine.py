import pytest

from wsi_assets.machine import cgroup_memory_limits


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": "4096"}),
        ("0::/slurm/job_7/step_0", {"slurm/job_7/memory.max": "4096", "slurm/job_7/step_0/memory.max": "max"}),
        ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": "4096"}),
    ],
    ids=["container", "slurm", "version 1"],
)
def test_the_limit_of_a_control_group_is_found(tmp_path, membership, files):
    named = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in named.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cgroup_memory_limits(tmp_path)) == [4096]
