from functools import cache

import pytest
from msgspec import structs

from dryserve.catalog.architecture import describe_model
from dryserve.catalog.hardware import find_gpu
from dryserve.catalog.model import Matrix
from dryserve.catalog.precision import BF16, FP8, integer_weights
from dryserve.catalog.sources import find_config
from dryserve.cost.constants import default_constants
from dryserve.cost.kernels import Kernels
from dryserve.cost.scales import Scales

H100 = find_gpu("h100-sxm")


@cache
def model():
    return describe_model(*find_config("Qwen3-30B-A3B"))


def kernels(**figures):
    return Kernels(structs.replace(H100, **figures), model(), default_constants(), Scales(), early=False)


def test_only_narrow_units_pay_to_quantise_their_inputs():
    def lopsided(precision):
        """Both products have the same weights, arithmetic and traffic, and fill the GPU."""
        deep, wide = (kernels().matmul(Matrix("mlp", *shape), precision, 8192) for shape in ((4096, 512), (512, 4096)))
        return deep - wide

    assert lopsided(FP8) == pytest.approx(kernels().elementwise(8192 * (4096 - 512) * 3))
    assert lopsided(BF16) == lopsided(integer_weights(4, 128)) == 0


def test_a_product_with_few_tiles_pays_for_idle_sms():
    deep, wide = (kernels().matmul(Matrix("mlp", *shape), BF16, 1) for shape in ((32768, 128), (128, 32768)))
    split = default_constants().kernels.split_kernels * kernels().floor
    assert deep - wide == pytest.approx(split * (1 - 1 / H100.sms))


def test_sms_limit_elementwise_kernels_on_fast_memory():
    def gain(sms):
        return kernels(sms=sms).elementwise(1e9) / kernels(sms=sms, bandwidth_gb_s=2 * H100.bandwidth_gb_s).elementwise(
            1e9
        )

    assert 1 < gain(H100.sms) < 1.5
    assert gain(0) == pytest.approx(2)  # a data sheet without SMs


@pytest.mark.parametrize("precision", [FP8, integer_weights(4, 128)])
def test_sms_limit_experts_that_they_scale_or_unpack(precision):
    def gain(precision):
        matrices = Matrix("experts", 7168, 4096), Matrix("experts", 2048, 7168)
        faster = kernels(bf16_tflops=2 * H100.bf16_tflops, fp8_tflops=2 * H100.fp8_tflops, watts=2 * H100.watts)
        usual, sped = (one.expert_work(*matrices, precision, 8, 1e5) for one in (kernels(), faster))
        return usual / sped

    assert 1 < gain(precision) < 1.3 < 1.6 < gain(BF16)
