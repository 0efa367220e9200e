"""These are arguments for every operator that a graph may call, in the order of its schema."""

from dataclasses import dataclass

from market.compute.program.graph import Symbol


@dataclass(frozen=True)
class Numbers:
    """This stands for a seeded tensor with values from `low` up to `high`."""

    shape: tuple
    low: float = -4
    high: float = 4
    dtype: str | None = None
    """None is the floating-point type under test."""
    has_gradient: bool = True


def real(*shape):
    return Numbers(shape, -1, 1)


def whole(high, *shape):
    return Numbers(shape, 0, high, "int64", has_gradient=False)


def fixed(*shape):
    return Numbers(shape, 0.1, 0.9, has_gradient=False)


def recurrent(gates):
    return [real(gates * 19, 21), real(gates * 19, 19), real(gates * 19), real(gates * 19)]


# Odd sizes reach both the vector loops and their scalar tails.
ROWS, COLUMNS = 37, 53
X = Numbers((ROWS, COLUMNS))
POSITIVE = Numbers(X.shape, 0.01, 9)
CHANCE = Numbers(X.shape, 0.01, 0.99)
MASK = Numbers(X.shape, 0, 2, "bool", has_gradient=False)
SPOTS = whole(COLUMNS, *X.shape)
LINE, IMAGE, VOLUME = real(3, 4, 37), real(3, 4, 11, 13), real(2, 4, 5, 6, 7)
CHANNELS = real(4)
STEPS, HIDDEN, CELL = real(5, 3, 21), real(1, 3, 19), real(3, 19)
LAYER_FLAGS = (True, 1, 0.0, True, False, False)
TWO_LAYERS = [each for width in (21, 21, 38, 38) for each in (real(57, width), real(57, 19))]
PROJECTED = [real(76, 21), real(76, 7), real(76), real(76), real(7, 19)]
HEADS = real(2, 3, 19, 16)
NORM = (IMAGE, CHANNELS, CHANNELS, fixed(4), fixed(4))
DOUBLE, SINGLE, DEVICE = (Symbol(symbol=name) for name in ("float64", "float32", "device"))
POWERS = (-2, -1.5, -1, -0.5, 0.3, 0.5, 1.5, 2, 2.5, 3)

_TABLE = [
    (
        """alias detach numpy_T mT squeeze t clone contiguous lift_fresh_copy tril triu zero_
        ones_like zeros_like rand_like abs cos erf exp floor neg round sign sin square max mean min
        sum celu elu elu_ gelu hardsigmoid hardsigmoid_ hardswish hardswish_ hardtanh hardtanh_
        leaky_relu leaky_relu_ log_sigmoid mish mish_ relu relu6 relu6_ relu_ selu selu_ sigmoid
        sigmoid_ silu silu_ softplus tanh tanh_ argmax argmin ceil expm1 trunc diagonal
        isnan nan_to_num sort randn_like normal_ uniform_ exponential_ bernoulli_.float""",
        (X,),
    ),
    ("log log1p reciprocal rsqrt sqrt", (POSITIVE,)),
    ("gelu", (X, "tanh")),
    ("bernoulli", (CHANCE,)),
    ("normal_", (real(7),)),
    ("prod", (Numbers(X.shape, 0.9, 1.1),)),
    ("cumprod prod.dim_int", (Numbers(X.shape, 0.9, 1.1), 0), (Numbers(X.shape, 0.9, 1.1), 1)),
    ("sort.stable", (X, True), (whole(5, *X.shape), False)),
    ("topk", (X, 5), (whole(5, *X.shape), 5), (whole(5, 3, 200), 2)),
    (
        """expand_as reshape_as view_as copy_ type_as add.Tensor add_.Tensor maximum minimum
        mul.Tensor mul_.Tensor sub.Tensor sub_.Tensor eq.Tensor ge.Tensor gt.Tensor le.Tensor
        lt.Tensor ne.Tensor huber_loss l1_loss mse_loss smooth_l1_loss""",
        (X, X),
    ),
    ("div.Tensor div_.Tensor xlogy.Tensor", (X, POSITIVE)),
    ("floor_divide", (fixed(*X.shape), fixed(*X.shape))),
    ("div.Tensor_mode", (X, POSITIVE, "floor"), (X, POSITIVE, "trunc")),
    ("add.Tensor sub.Tensor", (X, X, 0.3)),
    ("lerp.Scalar lerp_.Scalar", (X, X, 0.3)),
    (
        """fill_.Scalar full_like clamp clamp_max clamp_min remainder.Scalar rsub.Scalar eq.Scalar
        ge.Scalar gt.Scalar le.Scalar lt.Scalar ne.Scalar""",
        (X, 0.7),
    ),
    ("pow.Scalar", (1.7, X)),
    ("pow.Tensor_Scalar", *((POSITIVE, power) for power in POWERS)),
    ("linalg_vector_norm", *((X, power, [0]) for power in (0, 1, *POWERS)), (X,)),
    (
        """squeeze.dim unbind.int unsqueeze cumsum max.dim min.dim log_softmax.int softmax.int""",
        (X, 0),
        (X, 1),
    ),
    (
        """squeeze.dims flip amax amin logsumexp mean.dim std.correction std.dim sum.dim_IntList
        var.correction var.dim""",
        (X, [0]),
        (X, [1]),
    ),
    ("chunk split.Tensor", (X, 3)),
    ("split_with_sizes", (X, [30, 7])),
    ("flatten.using_ints movedim.int select.int swapaxes transpose.int", (X, 0, 1)),
    ("narrow slice.Tensor unfold", (X, 1, 3, 7)),
    ("expand", (X, [3, ROWS, COLUMNS])),
    ("permute", (X, [1, 0])),
    ("reshape view", (X, [COLUMNS, ROWS])),
    ("unflatten.int", (IMAGE, 1, [2, 2])),
    ("cat concat stack broadcast_tensors", ([X, X],)),
    ("constant_pad_nd repeat new_ones new_zeros", (X, [2, 3])),
    ("pad", *((IMAGE, [1, 2, 2, 1], mode) for mode in ("reflect", "replicate", "circular"))),
    ("roll", (X, [5], [1])),
    ("fill_.Tensor", (X, real())),
    ("gather", (X, 1, whole(COLUMNS, ROWS, 99))),
    ("scatter.src scatter_add", (X, 1, SPOTS, X)),
    ("scatter.value", (X, 1, SPOTS, 0.7)),
    ("scatter_reduce.two", *((X, 1, SPOTS, X, way) for way in ("sum", "mean", "prod", "amax"))),
    ("index_add", (X, 0, whole(ROWS, ROWS), X)),
    ("index_put", (X, [whole(ROWS, ROWS)], X, True), (X, [MASK], real())),
    ("index.Tensor", (X, [whole(ROWS, 99)])),
    ("index_select", (X, 0, whole(ROWS, 99))),
    ("embedding", (X, whole(ROWS, 9, 11))),
    ("masked_fill.Scalar masked_fill_.Scalar", (X, MASK, 0.7)),
    ("masked_fill.Tensor", (X, MASK, real())),
    ("im2col", (IMAGE, [3, 2], [1, 1], [1, 1], [2, 1])),
    ("col2im", (real(3, 8, 12), [4, 5], [2, 2], [1, 1], [0, 0], [1, 1])),
    ("pixel_shuffle", (IMAGE, 2)),
    ("_to_copy to.dtype to.dtype_layout", (X, DOUBLE), (X, SINGLE)),
    ("to.device", (X, DEVICE, SINGLE)),
    (
        "upsample_bicubic2d.vec upsample_bilinear2d.vec",
        (IMAGE, [17, 23], False, None),
        (IMAGE, [17, 23], True, None),
    ),
    ("upsample_linear1d.vec", (LINE, [50], False, None)),
    ("upsample_trilinear3d.vec", (VOLUME, [7, 5, 9], False, None)),
    ("upsample_nearest3d.vec", (VOLUME, [7, 5, 9], None)),
    ("upsample_nearest1d.vec", (LINE, [50], None)),
    ("upsample_nearest2d.vec", (IMAGE, [17, 23], None)),
    ("where.Scalar", (MASK, 0.3, 0.7)),
    ("where.ScalarOther", (MASK, X, 0.7)),
    ("where.ScalarSelf", (MASK, 0.3, X)),
    ("where.self", (MASK, X, X)),
    ("arange eye randperm scalar_tensor", (ROWS,)),
    ("arange.start", (0.3, 99)),
    ("arange.start_step", (0.3, 99, 0.7)),
    ("linspace", (0.3, 99, COLUMNS)),
    ("randint", (99, [ROWS])),
    ("randint.low", (3, 99, [ROWS])),
    ("ones zeros rand randn", ([ROWS, COLUMNS],)),
    ("full", ([ROWS], 0.7)),
    ("new_full", (X, [ROWS], 0.7)),
    ("__and__.Tensor __or__.Tensor logical_and logical_or", (MASK, MASK)),
    ("bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor", (MASK, MASK)),
    ("all any bitwise_not logical_not", (MASK,)),
    ("all.dim any.dim", (MASK, 1)),
    ("glu", (IMAGE, 1)),
    ("prelu", (IMAGE, CHANNELS)),
    ("alpha_dropout dropout dropout_ feature_dropout feature_dropout_", (IMAGE, 0.3, True)),
    ("batch_norm instance_norm", (*NORM, True, 0.1, 1e-5, False), (*NORM, False, 0.1, 1e-5, False)),
    ("batch_norm", (X, None, None, fixed(COLUMNS), fixed(COLUMNS), False, 0.1, 1e-5, False)),
    ("group_norm", (IMAGE, 2, CHANNELS, CHANNELS)),
    ("layer_norm", (X, [COLUMNS], real(COLUMNS), real(COLUMNS))),
    ("rms_norm", (X, [COLUMNS], real(COLUMNS))),
    ("avg_pool1d max_pool1d adaptive_avg_pool1d adaptive_max_pool1d", (LINE, [3])),
    ("avg_pool2d max_pool2d adaptive_avg_pool2d adaptive_max_pool2d", (IMAGE, [3, 2])),
    ("avg_pool3d max_pool3d adaptive_avg_pool3d", (VOLUME, [3, 2, 2])),
    ("mm matmul", (X, real(COLUMNS, 29)), (real(1, 700), real(700, 5))),
    ("matmul", (X, real(COLUMNS)), (real(999), real(999)), (HEADS, real(16, 7))),
    ("dot", (real(999), real(999))),
    ("mv", (X, real(COLUMNS))),
    ("addmm", (real(29), X, real(COLUMNS, 29))),
    ("linear", (X, real(29, COLUMNS), real(29)), (real(24, 600), real(40, 600))),
    ("bmm", (LINE, real(3, 37, 29)), (real(3, 2, 5), real(3, 5, 2))),
    ("baddbmm", (real(3, 4, 29), LINE, real(3, 37, 29))),
    ("einsum", ("bij,bkj->bik", [LINE, LINE])),
    ("conv1d conv_transpose1d", (LINE, real(4, 4, 3), CHANNELS)),
    ("conv2d conv_transpose2d.input", (IMAGE, real(4, 4, 3, 3), CHANNELS)),
    (
        "conv2d",
        (IMAGE, real(4, 1, 3, 3), None, [1, 1], [1, 1], [1, 1], 4),
        (IMAGE, real(4, 4, 3, 3), None, [2, 2], [1, 1], [2, 2]),
        (real(16, 4, 6, 6), real(4, 4, 3, 3)),
    ),
    ("conv3d conv_transpose3d.input", (VOLUME, real(4, 4, 3, 3, 3), CHANNELS)),
    ("conv1d.padding", (LINE, real(4, 4, 3), CHANNELS, [1], "same")),
    ("conv2d.padding", (IMAGE, real(4, 4, 3, 3), CHANNELS, [1, 1], "same")),
    ("conv3d.padding", (VOLUME, real(4, 4, 3, 3, 3), CHANNELS, [1, 1, 1], "same")),
    ("rnn_relu.input rnn_tanh.input", (STEPS, HIDDEN, recurrent(1), *LAYER_FLAGS)),
    ("gru.input", (STEPS, HIDDEN, recurrent(3), *LAYER_FLAGS)),
    ("lstm.input", (STEPS, [HIDDEN, HIDDEN], recurrent(4), *LAYER_FLAGS)),
    ("gru.input", (STEPS, real(4, 3, 19), TWO_LAYERS, False, 2, 0.3, True, True, False)),
    ("lstm.input", (STEPS, [real(1, 5, 7), real(1, 5, 19)], PROJECTED, *LAYER_FLAGS[:-1], True)),
    ("gru_cell", (real(3, 21), CELL, *recurrent(3))),
    ("lstm_cell", (real(3, 21), [CELL, CELL], *recurrent(4))),
    (
        "scaled_dot_product_attention",
        (HEADS, HEADS, HEADS),
        (HEADS, HEADS, HEADS, None, 0.0, True),
        (HEADS, HEADS, HEADS, real(19, 19), 0.2),
        (HEADS, HEADS, HEADS, real(2, 1, 19, 19)),
        (real(2, 6, 11, 16), HEADS, HEADS, None, 0.0, False, None, True),
    ),
    ("binary_cross_entropy", (CHANCE, CHANCE)),
    ("binary_cross_entropy_with_logits kl_div", (X, CHANCE)),
    ("cross_entropy_loss nll_loss_nd", (X, whole(COLUMNS, ROWS)), (IMAGE, whole(4, 3, 11, 13))),
    ("cross_entropy_loss", (X, CHANCE), (X, whole(COLUMNS, ROWS), fixed(COLUMNS), 1, -100, 0.1)),
]

CASES = [
    (name if "." in name else f"{name}.default", arguments)
    for names, *variants in _TABLE
    for name in names.split()
    for arguments in variants
]
