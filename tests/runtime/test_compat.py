import os
import types

import pytest
from jax._src import compilation_cache, debugging
from jax._src.cudnn import fused_attention_stablehlo
from jax.extend import backend

from zerojax.runtime import compat

HOPPER = types.SimpleNamespace(platform="gpu", compute_capability="9.0")


@pytest.mark.parametrize(
    ("patch", "module", "name"),
    [
        (compat.printing_in_stages, debugging, "_debug_callback_partial_auto"),
        (compat.removing_unreadable_cache_entries, compilation_cache, "get_executable_and_time"),
        (lambda: compat.as_if_local(HOPPER), backend, "get_default_device"),
        (lambda: compat.as_if_local(HOPPER), fused_attention_stablehlo, "check_compute_capability"),
        (lambda: compat.as_if_local(HOPPER), fused_attention_stablehlo, "is_cuda_compute_capability_equal"),
    ],
)
def test_a_patch_replaces_a_name_that_jax_has_and_ends_with_its_block_even_after_an_error(patch, module, name):
    original = getattr(module, name)
    with pytest.raises(ZeroDivisionError), patch():
        assert getattr(module, name) is not original
        raise ZeroDivisionError
    assert getattr(module, name) is original


def test_a_variable_that_was_unset_is_unset_again():
    with compat.replacing(os.environ, ZEROJAX_UNSET="1"):
        assert os.environ["ZEROJAX_UNSET"] == "1"
    assert "ZEROJAX_UNSET" not in os.environ
