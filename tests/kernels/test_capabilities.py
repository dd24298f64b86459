"""What kernels say they can do is true, and a stationary kernel needs no more than its profile."""

import ast
from dataclasses import dataclass, make_dataclass
from pathlib import Path

import numpy as np
import pytest

import kmedist as km
from kmedist import kernels
from kmedist.kernel_names import KERNEL_MODULES
from kmedist.kernels import Block, Stationary
from kmedist.kernels.level2 import Finish
from tests.kernels.built_in import BUILT_IN, built_in_kernels, plain_kernel
from tests.reference import assert_close, random_bags, slow_gram


@dataclass(frozen=True, repr=False)
class OnlyProfile(Stationary):
    def of_squared_distance(self, squared):
        return 1 / (1 + squared)


KERNELS = [*built_in_kernels(1.3), OnlyProfile(1.3)]
RNG = np.random.default_rng(0)
X = RNG.normal(size=(7, 3))
Z = RNG.normal(size=(5, 3))
COEF = RNG.normal(size=(7, 7))


def those_with(capability):
    able = [kernel for kernel in KERNELS if getattr(kernel, capability)]
    return pytest.mark.parametrize("kernel", able, ids=repr)


def by_differences(function, step=1e-5):
    """The derivatives at zero of a function of three numbers, along a last axis."""
    return np.stack([function(h) - function(-h) for h in step * np.eye(3)], axis=-1) / (2 * step)


def test_the_names_for_the_help_are_those_of_the_built_in_kernels():
    modules = {kernel.name: type(kernel).__module__.split(".")[-1] for kernel in BUILT_IN}
    assert modules == KERNEL_MODULES


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
def test_sums_at_several_scales_are_those_of_a_double_loop(kernel):
    bags = random_bags(0, 8, most=200, weighted=True)
    block = bags.as_block()
    scales = (0.5, 2.0) if kernel.has_lengthscale else (1.0, 1.0)
    sums = kernel.pair_sums_at_scales(block, block, scales, "float64")
    for actual, scale in zip(sums, scales, strict=True):
        assert_close(actual, slow_gram(plain_kernel(kernel.rescaled(scale)), bags), "float64")
    if not kernel.has_lengthscale:
        with pytest.raises(km.KmedistError, match="no lengthscale"):
            kernel.pair_sums_at_scales(block, block, (2.0,), "float64")


@those_with("has_spectrum")
def test_the_spectrum_is_the_kernels_own(kernel):
    features = km.RandomFeatures(8192).fit(kernel, X, np.ones(7), 0, "float64")
    mapped = features.embed(Block.from_points(X))
    np.testing.assert_allclose(mapped @ mapped.T, plain_kernel(kernel)(X, X), atol=0.02)


@those_with("works_from_gram")
def test_values_from_inner_products_are_those_from_points(kernel):
    values = Finish(kernel).values(X @ Z.T, (X**2).sum(axis=1), (Z**2).sum(axis=1))
    assert_close(values, plain_kernel(kernel)(X, Z), "float64")


@pytest.mark.parametrize(
    "kernel", [k for k in KERNELS if k.works_from_gram and not k.embeds_as_mean], ids=repr
)
def test_level2_gradients_are_those_of_differences(kernel):
    for name in kernel.default_feature_maps:
        settings = {"nystrom": km.Nystrom(6), "random": km.RandomFeatures(6)}[name]
        features = settings.fit(kernel, Z, np.ones(5), 0, "float64")

        def scores(shift, features=features):
            return (COEF[:, :6] * features.embed(Block.from_points(X + shift))).sum(axis=1)

        gradient = features.level2_gradient(COEF[:, :6], X)
        np.testing.assert_allclose(gradient, by_differences(scores), rtol=1e-5, atol=1e-6)


@those_with("has_lengthscale")
def test_lengthscale_gradients_are_those_of_differences(kernel):
    def loss(logs):
        return (COEF * plain_kernel(kernel.with_params(lengthscale=np.exp(logs)))(X, X)).sum()

    gram, by_lengthscales = kernel.with_params(lengthscale=1.0).gram_with_gradient(X)
    assert_close(np.diagonal(gram), kernel.diagonal(X), "float64")
    np.testing.assert_allclose(by_lengthscales(COEF), by_differences(loss), atol=1e-4)


def test_a_profile_alone_costs_more_and_has_no_random_features():
    kernel = OnlyProfile(1.0)
    assert kernel.nanoseconds_per_pair(3) > 10 * km.RBF().nanoseconds_per_pair(3)
    assert kernel.default_feature_maps == ("nystrom",)
    with pytest.raises(km.KmedistError, match="does not define frequency_radii"):
        km.RandomFeatures().fit(kernel, X, np.ones(7), 0, "float64")


def test_a_profile_that_is_not_one_at_zero_is_refused():
    class Tall(Stationary):
        def of_squared_distance(self, squared):
            return 2 / (1 + squared)

    with pytest.raises(km.KmedistError, match="1 at distance zero"):
        Tall()


def test_a_users_fields_neither_clash_nor_claim_anything():
    names = ["lengthscale", "lengthscales", "degree", "offset", "spectrum", "cost", "profile"]
    kernel = make_dataclass("Mine", names, bases=(km.Kernel,), frozen=True)(*["auto"] * len(names))
    assert not any(hasattr(km.Kernel, name) for name in names)
    assert not kernel.has_lengthscale
    assert not kernel.has_automatic_lengthscale


def test_nothing_outside_kernels_tests_a_kernels_class():
    classes = {type(kernel).__name__ for kernel in BUILT_IN} | set(kernels.__all__)
    classes -= {"Kernel", "Block"}
    home = Path(kernels.__file__).parent
    sites = []
    for path in home.parent.rglob("*.py"):
        text = path.read_text()
        if home in path.parents or "kmedist.kernels" not in text:
            continue
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "isinstance":
                tested = {getattr(part, "id", "") for part in ast.walk(node.args[1])}
                if tested & classes:
                    sites.append(f"{path.name}:{node.lineno}")
    assert not sites
