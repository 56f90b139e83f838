"""Hand-written Triton kernels for Muon's matrix products, over stacks of 16-bit matrices."""

# mypy: disable-error-code=untyped-decorator

import triton
import triton.language as tl

#: The side of an output tile, and how much of the inner dimension one ``tl.dot`` covers. With these sizes, two programs
#: fit in an H100's multiprocessor.
TILE, DEPTH = 128, 64
PRODUCT_OPTIONS = {"num_stages": 3}
#: A matrix's norm is summed by at most ``PARTS`` programs, each of which loads ``BLOCK`` elements at a time.
PARTS, BLOCK = 256, 4096

_TILE, _DEPTH, _PARTS, _BLOCK = map(tl.constexpr, (TILE, DEPTH, PARTS, BLOCK))


@triton.jit(do_not_specialize=["tiles", "length"])
def fusestep_symmetric(
    left: tl.tensor_descriptor,
    right: tl.tensor_descriptor,
    addend: tl.tensor_descriptor,
    target: tl.tensor_descriptor,
    tiles: tl.int32,
    length: tl.int32,
    a: tl.float32,
    b: tl.float32,
    c: tl.float32,
    transposed: tl.constexpr,
    adds: tl.constexpr,
) -> None:
    """Compute one tile of ``left @ right.mT`` on or below the diagonal, and store it on both sides of the diagonal.

    Each matrix has ``tiles`` such tiles, and ``length`` is the inner dimension. With ``adds``, the result is
    ``a * I + b * addend + c * product``. No masks are needed, because descriptors read zeros past an edge.
    """
    matrix, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    tile_row = ((tl.sqrt_rn((8 * tile + 1).to(tl.float32)) - 1) * 0.5).to(tl.int32)
    row, column = tile_row * _TILE, (tile - tile_row * (tile_row + 1) // 2) * _TILE
    total = tl.zeros((_TILE, _TILE), tl.float32)
    for start in range(0, length, _DEPTH):
        if transposed:
            left_tile = left.load([matrix, start, row]).reshape(_DEPTH, _TILE).T
            right_tile = right.load([matrix, start, column]).reshape(_DEPTH, _TILE)
        else:
            left_tile = left.load([matrix, row, start]).reshape(_TILE, _DEPTH)
            right_tile = right.load([matrix, column, start]).reshape(_TILE, _DEPTH).T
        total = tl.dot(left_tile, right_tile, total)
    if adds:
        diagonal = (row + tl.arange(0, _TILE))[:, None] == (column + tl.arange(0, _TILE))[None, :]
        linear = b * addend.load([matrix, row, column]).reshape(_TILE, _TILE).to(tl.float32)
        total = c * total + linear + tl.where(diagonal, a, 0.0)
    result = total.to(target.dtype)
    target.store([matrix, row, column], result.reshape(1, _TILE, _TILE))
    if column < row:
        target.store([matrix, column, row], result.T.reshape(1, _TILE, _TILE))


@triton.jit(do_not_specialize=["parts"])
def fusestep_squares(source: tl.tensor, sums: tl.tensor, size: tl.int64, parts: tl.int32) -> None:
    """Sum the squares in every ``parts``-th block of one matrix. The sum is in float64, so it cannot overflow."""
    matrix, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    source += matrix.to(tl.int64) * size
    total = tl.zeros((_BLOCK,), tl.float64)
    start = part.to(tl.int64) * _BLOCK
    while start < size:
        index = start + tl.arange(0, _BLOCK)
        value = tl.load(source + index, mask=index < size, other=0).to(tl.float32).to(tl.float64)
        total += value * value
        start += parts * _BLOCK
    tl.store(sums + tl.program_id(0), tl.sum(total))


@triton.jit(do_not_specialize=["parts"])
def fusestep_normalize(
    source: tl.tensor,
    target: tl.tensor,
    sums: tl.tensor,
    size: tl.int64,
    parts: tl.int32,
    floor: tl.float32,
    softening: tl.float32,
    norm: tl.float32,
) -> None:
    """Scale every ``parts``-th block of one matrix, given the sums of ``fusestep_squares``, toward the norm ``norm``.

    Each element is read and written by the same thread, so ``target`` may be ``source``.
    """
    matrix, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    lanes = tl.arange(0, _PARTS)
    squares = tl.sum(tl.load(sums + matrix * parts + lanes, mask=lanes < parts, other=0))
    soft, least = tl.full((), softening, tl.float32).to(tl.float64), tl.full((), floor, tl.float32).to(tl.float64)
    divisor = tl.sqrt(squares + soft * soft)
    divisor = tl.where(divisor < least, least, divisor)
    # The factor may lie outside float32's range, but its root does not.
    root = tl.sqrt(norm / tl.where(divisor == 0, 1, divisor)).to(tl.float32)
    first = matrix.to(tl.int64) * size
    start = part.to(tl.int64) * _BLOCK
    while start < size:
        index = start + tl.arange(0, _BLOCK)
        value = tl.load(source + first + index, mask=index < size).to(tl.float32)
        tl.store(target + first + index, (value * root * root).to(target.dtype.element_ty), mask=index < size)
        start += parts * _BLOCK
