import os

import pytest

from kernellab import host

GB = 10**9


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A host with 64 cores and 512 GB, whose cgroup files the test writes."""

    def write(files):
        for path, text in {"proc/meminfo": f"MemAvailable: {500 * GB // 1000} kB", **files}.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(f"{text}\n")
        return host.cores.__wrapped__(), host.available_memory()

    monkeypatch.setattr(host, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    return write


def test_cgroup_v2_with_the_limits_on_an_ancestor(machine):
    files = {
        "proc/self/cgroup": "0::/pod/app",
        "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/app/memory.max": "max",
        "sys/fs/cgroup/pod/cpu.max": "150000 100000",
        "sys/fs/cgroup/pod/memory.max": 4 * GB,
        "sys/fs/cgroup/pod/memory.current": 3 * GB,
        "sys/fs/cgroup/pod/memory.stat": f"anon {GB}\nactive_file {GB}\ninactive_file {GB}",
    }
    assert machine(files) == (2, 3 * GB)


def test_cgroup_v1_in_a_container_that_sees_only_its_own(machine):
    files = {
        "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 400000,
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 2 * GB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": GB // 2,
    }
    assert machine(files) == (4, 3 * GB // 2)


def test_without_limits_the_machine_counts(machine):
    files = {
        "proc/self/cgroup": "4:memory:/\n3:cpu:/",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1,
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 9223372036854771712,
    }
    assert machine(files) == (64, 512 * GB)
