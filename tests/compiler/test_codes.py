"""The 8-bit code, stochastic rounding and their noise, against plain arithmetic."""

import math

import pytest
import torch

from fusestep.compiler import formats, noise
from fusestep.optim.state import packing

FORMATS = {"signed": formats.SIGNED, "divisor": formats.DIVISOR, "unsigned": formats.UNSIGNED}


def nearest_level(number):
    """Round to four significant bits, with ties away from zero."""
    fraction, exponent = math.frexp(abs(number))
    return math.copysign(math.ldexp(math.floor(fraction * 16 + 0.5) / 16, exponent), number)


def levels_below(number, count):
    """Return the level that lies ``count`` levels below ``number``."""
    for _ in range(count):
        fraction, exponent = math.frexp(number)
        number -= math.ldexp(1 / 32 if fraction == 0.5 else 1 / 16, exponent)
    return number


@pytest.mark.parametrize("name", FORMATS)
def test_a_value_becomes_the_nearest_level_in_its_blocks_range(name):
    values = 10 ** (torch.rand(1000) * 12 - 9) * (torch.rand(1000) > 0.1)
    values = values if name == "unsigned" else values * torch.randn(1000).sign()
    expected = []
    for block in values.split(32):
        levels = [nearest_level(number) for number in block.tolist()]
        lowest = levels_below(max(map(abs, levels)), 254 if name == "unsigned" else 126)
        for number, level in zip(block.tolist(), levels, strict=True):
            vanishes = abs(number) <= (lowest / 2 if name == "signed" else 0)
            expected.append(0 if vanishes else math.copysign(max(abs(level), lowest), level))
    packed = packing.pack(values, FORMATS[name])
    assert packing.unpack(packed).tolist() == expected and packed.scales.shape == (32,)
    assert packing.unpack(packing.pack(packing.unpack(packed), FORMATS[name])).tolist() == expected


def test_the_ends_of_float32_are_kept():
    values = torch.zeros(5, 32)
    values[:, 0] = torch.tensor([math.inf, math.nan, 1e-45, 3e38, 0])
    values[1, 1] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    actual = packing.unpack(packing.pack(values, formats.UNSIGNED)).float()
    assert actual[0, 0] == math.inf and actual[1, :2].isnan().all() and actual[2, 0] > 0 and not actual[:, 2:].any()
    assert actual[3, 0] == nearest_level(3e38) and actual[4, 0] == 0


@pytest.mark.parametrize(
    ("fmt", "number", "low", "high"),
    [
        (formats.STOCHASTIC[torch.bfloat16], -1.001, -1 - 2**-7, -1),
        (formats.STOCHASTIC[torch.float16], 1.0003, 1, 1 + 2**-10),
        (formats.STOCHASTIC[torch.float16], -2.3 * 2**-24, -3 * 2**-24, -2 * 2**-24),
        (formats.STOCHASTIC[torch.float16], 0.2 * 2**-24, 0, 2**-24),
        (formats.SIGNED, -1.9, -2, -1.875),
        (formats.UNSIGNED, 1.01, 1, 1.125),
    ],
)
def test_stochastic_rounding_is_unbiased(fmt, number, low, high):
    count = 1 << 16
    bits = noise.draw(torch.tensor(7.0), torch.arange(count, dtype=torch.int32))
    actual = fmt.load(*fmt.store(torch.full((count,), number), bits)).double()
    assert set(actual.tolist()) == {low, high}
    assert abs(actual.mean() - number) < 2 * (high - low) / count**0.5  # four standard deviations


@pytest.mark.parametrize("fraction", [0.01, 0.5, 0.97])
def test_a_first_moment_below_its_blocks_range_is_right_on_average(fraction):
    lowest, count = levels_below(1.0, 126), 1 << 16
    values = torch.full((count,), -fraction * lowest).index_fill_(0, torch.arange(0, count, 32), 1)
    bits = noise.draw(torch.tensor(7.0), torch.arange(count, dtype=torch.int32))
    actual = formats.SIGNED.load(*formats.SIGNED.store(values, bits))[values < 0] / -lowest
    assert set(actual.tolist()) == {0, 1} and actual.mean() == pytest.approx(
        fraction, abs=4 * (fraction * (1 - fraction) / count) ** 0.5
    )


def test_stochastic_float16_overflows_only_where_nearest_does():
    (actual,) = formats.STOCHASTIC[torch.float16].store(torch.tensor([-65519.0, 65536]), torch.tensor(-1).int())
    assert actual.tolist() == [-65504, math.inf]


@pytest.mark.parametrize("dtype", formats.STOCHASTIC)
def test_stochastic_rounding_leaves_every_16_bit_value_alone(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    for bits in (0, -1):
        (actual,) = formats.STOCHASTIC[dtype].store(values.float(), torch.tensor(bits, dtype=torch.int32))
        assert torch.where(values.isnan(), actual.isnan(), actual.view(torch.int16) == values.view(torch.int16)).all()


def test_noise_is_uncorrelated_across_elements_steps_and_parameters():
    def uniform(step=1, seed=0):
        elements = (torch.arange(1 << 18) + noise.noise_offset(seed, 0)).to(torch.int32)
        return noise.high_bits(noise.draw(torch.tensor(float(step)), elements), 16) / 2**16 - 0.5

    first = uniform()
    others = [uniform(step=2), uniform(seed=1), *map(first.roll, (1, 2, 32, 512))]
    assert all(abs((first * other).mean() * 12) < 0.01 for other in others)
    # Like independent numbers, a matrix of them has no direction in which errors would pile up.
    assert torch.linalg.matrix_norm(first.view(512, 512), 2) < 1.05 * 2 * (512 / 12) ** 0.5
