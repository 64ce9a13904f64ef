from concurrent.futures import ThreadPoolExecutor

import cupyx
import pytest

import allocator
from tests.internals import locks
from tests.support import ROOT, MiB, empty, new_stream, run_on_device

prometheus_client = pytest.importorskip("prometheus_client")


def scrape():
    """Goes through the text format, and gives the samples by name, device and pool."""
    from prometheus_client.parser import text_string_to_metric_families

    from allocator.prometheus import Collector

    registry = prometheus_client.CollectorRegistry()
    registry.register(Collector())
    families = text_string_to_metric_families(prometheus_client.generate_latest(registry).decode())
    samples = [sample for family in families for sample in family.samples]
    found = {
        (s.name.removeprefix("cupy_allocator_"), s.labels["device"], s.labels.get("pool")): s.value
        for s in samples
    }
    assert len(found) == len(samples)
    return found


def test_every_field_by_pool_and_overall_and_for_pinned_memory(any_pool):
    with allocator.mempool("weights"):
        kept = [empty(4 * MiB), cupyx.empty_pinned(MiB, "uint8")]
    kept.append(empty(2 * MiB))
    found = scrape()
    for prefix, labels, stats in [
        ("", ("0", "weights"), allocator.memory_stats("weights")),
        ("overall_", ("0", None), allocator.memory_stats()),
        ("", ("host", "pinned"), allocator.memory_stats(device="host")),
    ]:
        assert stats.allocated_bytes
        for name, value in stats.as_dict().items():
            total = found.get((f"{prefix}{name}_total", *labels))
            assert found.get((prefix + name, *labels), total) == value


def test_the_alert_rules_counter_outlives_a_pool(pool):
    with allocator.mempool("job", limit=MiB) as job, pytest.raises(MemoryError):
        empty(2 * MiB)
    job.close()
    assert scrape()["overall_ooms_total", "0", None] == 1
    assert "cupy_allocator_overall_ooms_total" in (ROOT / "docs/monitoring.md").read_text()


@pytest.mark.parametrize("name", ['a "b"\\\n{c}', "重み", "\udcff"])
def test_any_name_even_if_a_closed_pool_had_it(pool, name):
    kept = []
    for _ in range(2):
        with allocator.mempool(name) as named:
            kept.append(empty(2 * MiB))
        named.close()
    assert scrape()["allocated_bytes", "0", name.replace("\udcff", "\\udcff")] == 4 * MiB


def test_a_scrape_calls_no_cuda_and_takes_no_lock(pool, sim):
    x = empty(MiB)
    with new_stream(), allocator.capture() as dead:
        x + 1
    del dead
    with new_stream(), allocator.capture(), ThreadPoolExecutor(1) as thread:
        x + 1
        before, held = sim.calls.copy(), locks()
        for lock in held:
            lock.__enter__()
        try:
            assert thread.submit(scrape).result(timeout=10)
        finally:
            for lock in held:
                lock.__exit__(None, None, None)
        assert sim.calls == before


@pytest.mark.sim
def test_a_scrape_starts_nothing():
    printed = run_on_device("""
        from allocator.prometheus import Collector
        print(sum(len(family.samples) for family in Collector().collect()))
        allocator.install(limit="50%")
        list(Collector().collect())
        print(sim.started)
    """)
    assert printed == "0\nFalse"
