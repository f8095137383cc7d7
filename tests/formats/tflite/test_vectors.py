"""The public single-op vectors."""

import pytest

from tests.support.nnapi import parametrize_vectors

parametrize_backends = pytest.mark.parametrize("backend", ["reference", "cpu"])


@parametrize_backends
@parametrize_vectors(40)
def test_nnapi_vector_is_within_tolerance(vector, backend):
    vector.check(backend)


@parametrize_backends
@parametrize_vectors(6, "int16")
def test_int16_vector_is_exact(vector, backend):
    vector.check(backend)
