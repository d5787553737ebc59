import os
import sys

import pytest

from tests.common import make, normal, with_gradients
from zerojax import ConfigError, load_config
from zerojax.offload import limits

OFFLOAD = load_config("zero.offload_optimizer=true").zero


def test_offload_lifts_the_limit_on_pinned_memory_unless_it_is_the_users_or_already_read(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 4096, "SC_PHYS_PAGES": 2**27}.get)
    for has_started, config, gibibytes in [(True, OFFLOAD, 64), (False, load_config().zero, 64), (False, OFFLOAD, 512)]:
        monkeypatch.setattr(limits, "backend_has_started", lambda has_started=has_started: has_started)
        limits.lift_pinned_limit(config)
        assert limits.pinned_limit() == gibibytes * 2**30
    os.environ.clear()
    limits.lift_pinned_limit(load_config().zero, offloads_layers=True)
    assert limits.pinned_limit() == 512 * 2**30
    os.environ[limits.PINNED_LIMIT] = "10"
    limits.lift_pinned_limit(OFFLOAD)
    assert limits.pinned_limit() == 10 * 2**30


def test_more_than_jax_pins_for_a_gpu_is_refused_before_anything_compiles(monkeypatch, compilations):
    monkeypatch.setattr(sys.modules["zerojax.engine.initialize"], "platform_of", lambda mesh: "gpu")
    monkeypatch.setenv(limits.PINNED_LIMIT, "0")
    with pytest.raises(ConfigError, match=f"set {limits.PINNED_LIMIT}=.* before JAX starts"):
        make(normal(0, w=(8, 8)), with_gradients(None), "zero.offload_optimizer=true")
    assert not compilations
