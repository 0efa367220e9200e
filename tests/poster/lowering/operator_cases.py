"""These are arguments for every operator that a graph may call, in the order of its schema."""

from dataclasses import dataclass
from math import inf, nan

import torch


@dataclass(frozen=True)
class Numbers:
    """This stands for a seeded tensor with values from `low` up to `high`."""

    shape: tuple
    low: float = -4
    high: float = 4
    dtype: str = "float32"
    has_gradient: bool = True
    is_whole: bool = False
    """Whole numbers tie with each other, and meet the corners of functions."""


def real(*shape):
    return Numbers(shape, -1, 1)


def whole(high, *shape, low=0):
    return Numbers(shape, low, high, "int64", has_gradient=False)


def fixed(*shape):
    return Numbers(shape, 0.1, 0.9, has_gradient=False)


def recurrent(gates):
    return [real(gates * 19, 21), real(gates * 19, 19), real(gates * 19), real(gates * 19)]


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
DOUBLE, SINGLE, DEVICE = torch.float64, torch.float32, torch.device("cpu")
TIED, TIED_IMAGE = Numbers((7, 9), -7, 8, is_whole=True), Numbers(IMAGE.shape, 0, 3, is_whole=True)
WHOLE = Numbers((7, 9), -7, 8, has_gradient=False, is_whole=True)
SIGNED, NUMBER, EMPTY = whole(9, 7, 9, low=-9), real(), real(0, 3)
BYTES, SMALL = (Numbers((7, 9), 0, 127, dtype, has_gradient=False) for dtype in ("uint8", "int8"))
EDGES = torch.tensor([0.0, -0.0, 1.0, -2.5, 200.0, -200.0, inf, -inf, nan])
CHOSEN = torch.tensor([True, False, True])
LABELS = whole(COLUMNS, ROWS)
NO_LABELS = torch.full((ROWS,), -100)
WAYS = ("sum", "mean", "prod", "amax", "amin")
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
    ("sort.stable", (X, True), (whole(5, *X.shape), True)),
    ("topk", (X, 5), (X, 3, 0, False)),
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

_CORNERS = [
    (
        """abs sign relu relu6 hardtanh hardsigmoid hardswish leaky_relu elu selu celu max min
        argmax argmin round log_sigmoid""",
        (TIED,),
    ),
    ("abs sign neg square relu floor ceil trunc round sum max min bitwise_not sin", (SIGNED,)),
    ("isnan nan_to_num relu abs sigmoid tanh exp elu softplus log_sigmoid argmax", (EDGES,)),
    ("nan_to_num", (EDGES, 1.0, 2.0, 3.0)),
    ("sum mean prod max argmax t squeeze all sort numpy_T", (NUMBER,)),
    ("cumsum softmax.int max.dim sum.dim_IntList", (NUMBER, 0)),
    ("sum prod any all relu t", (EMPTY,)),
    ("sum max min any", (MASK,)),
    ("maximum minimum ge.Tensor le.Tensor l1_loss huber_loss smooth_l1_loss", (TIED, TIED)),
    ("maximum minimum add.Tensor mul.Tensor", (MASK, MASK), (SIGNED, real(9)), (BYTES, BYTES)),
    ("add.Tensor sub.Tensor mul.Tensor", (BYTES, 200), (SMALL, 100), (SIGNED, 0.5), (X, 2)),
    ("add_.Tensor mul_.Tensor", (SMALL, SIGNED), (TIED, SIGNED)),
    ("neg bitwise_not sum square", (BYTES,)),
    ("__and__.Tensor __or__.Tensor bitwise_xor.Tensor logical_and logical_or", (SIGNED, SIGNED)),
    ("div.Tensor floor_divide", (SIGNED, 4), (SIGNED, -4), (WHOLE, 0.1), (WHOLE, -0.3)),
    ("div.Tensor_mode", *((SIGNED, by, way) for by in (4, -4) for way in (None, "floor", "trunc"))),
    ("remainder.Scalar", (SIGNED, 4), (SIGNED, -4), (TIED, 0.1), (TIED, -2), (SIGNED, 2.5)),
    ("clamp hardtanh", (TIED, -2, 3), (SIGNED, -2, 3)),
    ("clamp", (SIGNED, None, 0.5), (X, 2, 1)),
    ("pow.Scalar", (2, whole(63, 99, low=-2)), (2, TIED), (-1, whole(99, 9)), (0, whole(3, 9))),
    ("pow.Scalar", (10000.0, CHANCE), (-2.0, SIGNED), (0.5, SIGNED)),
    ("pow.Tensor_Scalar", (SIGNED, 3), (SIGNED, 2.0), (TIED, 0), (TIED, 1), (TIED, 3)),
    ("xlogy.Tensor", (TIED, Numbers((7, 9), 0.1, 3))),
    ("rsub.Scalar", (X, 2, 3), (SIGNED, 2), (SIGNED, 0.5)),
    ("elu", (X, 0.5, 2.0, 0.3), (Numbers((9,), 90, 200),)),
    ("softplus", (X, 2.0, 3.0), (Numbers((99,), -200, 200),)),
    ("prelu", (TIED, real(1)), (real(5), real(1)), (NUMBER, real(1))),
    ("to.dtype", *((Numbers((99,), -120, 120), d) for d in (torch.int8, torch.int64, torch.bool))),
    ("to.dtype", *((whole(2**40, 99), d) for d in (torch.uint8, torch.int16, torch.int32))),
    ("type_as copy_", (TIED, SIGNED), (SIGNED, TIED), (SMALL, SIGNED)),
    ("copy_", (X, real(COLUMNS))),
    ("masked_fill.Scalar", (SPOTS, MASK, 3), (X, MASK, -inf), (MASK, MASK, True)),
    ("where.self", (MASK, real(COLUMNS), SPOTS), (MASK, MASK, MASK), (MASK, real(2, 1, 1), X)),
    ("tril triu", (IMAGE, 2), (MASK, -1), (SIGNED, -1)),
    ("diagonal", (IMAGE, 2, 3, 1), (IMAGE, -1, 0, 2), (X, 99)),
    ("select.int", (X, -1, -1), (X, 0, -3)),
    ("slice.Tensor", (X, -1, -9, 2**63 - 1, 2), (X, 0, 5, 2), (X, 1, None, -1)),
    ("narrow", (X, -1, -5, 5)),
    ("cat", ([TIED, SIGNED, real(0)], -1), ([EMPTY, EMPTY],)),
    ("stack", ([X, X], -1), ([NUMBER, NUMBER],)),
    ("repeat", (X, [2, 1, 2])),
    ("roll", (X, [-60, 2], [1, 0]), (X, [7])),
    ("pad", *((IMAGE, [-1, 3, 2, -2], mode) for mode in ("reflect", "replicate", "circular"))),
    ("pad", (IMAGE, [-1, 3, 2, -2, 1, 0], "constant", 0.5), (MASK, [1, 0], "constant", 1.0)),
    ("sum.dim_IntList mean.dim amax amin logsumexp", (TIED_IMAGE, [0, -1], True)),
    ("sum.dim_IntList mean.dim amax", (X, [])),
    ("sum.dim_IntList", (WHOLE, [0], False, torch.int64), (MASK, None, False, SINGLE)),
    ("logsumexp", (torch.tensor([[-inf, -inf], [inf, 0], [-inf, 1]]), [1])),
    ("max.dim min.dim argmax argmin", (TIED, -1, True), (SIGNED, 0)),
    ("cumsum cumprod prod.dim_int", (Numbers((7, 9), -2, 3, is_whole=True), 1), (SIGNED, 0)),
    ("cumsum", (MASK, -1)),
    ("var.correction std.correction", (X, None, 0), (X, [1], 2.5, True)),
    ("var.dim std.dim", (X, [1], False), (Numbers((3, 5), 1, 2, is_whole=True), [1])),
    ("linalg_vector_norm", *((TIED, power, [1], True) for power in (inf, -inf, 1, 3, -1))),
    ("linalg_vector_norm", (Numbers((3, 5), 0, 1, is_whole=True), 2, [1])),
    ("sort.stable", (TIED, True, 0, True), (SIGNED, True, 1, True), (MASK, True, 1, True)),
    ("sort.stable", (EDGES, True), (EDGES, True, 0, True), (EDGES.flip(0), True, 0, True)),
    ("gather", (IMAGE, -2, whole(11, 2, 3, 20, 5)), (MASK, 0, whole(ROWS, 5, 5))),
    ("index_select", (IMAGE, -2, whole(11, 20)), (X, 1, whole(9))),
    ("embedding", (X, whole(5, 9, 11), 2), (X, whole(5, 9, 11), -1, True, False)),
    ("embedding", (X, Numbers((9,), 0, 9, "int32", has_gradient=False))),
    (
        "index.Tensor",
        (IMAGE, [None, whole(4, 5, 1, low=-4), whole(11, 6, low=-11)]),
        (IMAGE, [None, whole(4, 5, 1), None, whole(13, 6)]),
        (IMAGE, [None, None, None, whole(13)]),
    ),
    (
        "index_put",
        (IMAGE, [None, whole(4, 5, low=-4)], real(5, 1, 13)),
        (IMAGE, [whole(3, 5), None, whole(11, 5)], real(5, 4, 13), True),
        (IMAGE, [CHOSEN], real(11, 13)),
        (IMAGE, [CHOSEN], real(2, 4, 11, 13)),
        (IMAGE, [CHOSEN], real(13), True),
        (IMAGE, [CHOSEN, None, whole(11)], real(4, 13)),
        (IMAGE, [CHOSEN, whole(4, 2)], NUMBER),
        (real(2, 3, 3), [None, CHOSEN & CHOSEN[:, None]], real(2, 4)),
        (SIGNED, [whole(7, 3)], whole(9, 9)),
        (MASK, [whole(7, 3)], torch.tensor(True)),
    ),
    ("index_add", (IMAGE, -1, whole(13, 20), real(3, 4, 11, 20), 0.5)),
    ("scatter.value", (SIGNED, 0, whole(7, 2, 4), 3), (MASK, 1, whole(9, 5, 5), True)),
    (
        "scatter_reduce.two",
        *((TIED, 0, whole(7, 7, 9), TIED, way, own) for way in WAYS for own in (True, False)),
        *((SIGNED, 1, whole(9, 3, 5), SIGNED, way) for way in WAYS),
    ),
    ("arange.start_step", (9, -4, -3), (0, 9, 2, SINGLE)),
    ("linspace", (0, 9, 5, torch.int64), (3, 4, 1)),
    ("full", ([3], True), ([3], 7), ([3], -inf)),
    ("full_like", (SIGNED, 2.7), (MASK, 1)),
    ("dropout feature_dropout alpha_dropout", (X, 0.0, True), (X, 1.0, True), (X, 0.3, False)),
    ("uniform_ normal_", (X, 2.0, 3.0)),
    ("exponential_ bernoulli_.float", (X, 0.2)),
    ("batch_norm", (X, None, None, None, None, True, 0.1, 1e-5, False)),
    ("batch_norm", (X, real(COLUMNS), None, fixed(COLUMNS), fixed(COLUMNS), True, 0.3, 0.1, False)),
    ("instance_norm", (LINE, None, None, None, None, True, 0.1, 1e-5, False)),
    ("layer_norm rms_norm", (IMAGE, [11, 13])),
    ("group_norm", (real(5, 6), 2)),
    ("max_pool2d", (TIED_IMAGE, [2]), (TIED_IMAGE, [3], [2], [1]), (LINE, [2], [1], [0], [2])),
    ("max_pool2d", (TIED_IMAGE, [2], [], [0], [1], True), (IMAGE, [2], [3], [1], [1], True)),
    ("max_pool3d", (real(1, 2, 6, 6, 5), [3], [], [1], [1, 2, 1], True)),
    ("gather", (X, 0, whole(1, 0))),
    ("max_pool1d", (LINE, [37]), (LINE, [4], [3], [2], [2], True)),
    (
        "avg_pool2d",
        *(
            (IMAGE, [4, 3], [3], [1], up, padded)
            for up in (False, True)
            for padded in (False, True)
        ),
        (IMAGE, [2], [2], [1], True, True, 3),
        (IMAGE, [5, 6], [2, 3], [2, 1], True),
    ),
    ("adaptive_avg_pool2d adaptive_max_pool2d", (TIED_IMAGE, [1, 1]), (LINE, [2, 50])),
    ("adaptive_avg_pool2d", (real(2, 3, 10, 12), [2, 2]), (real(2, 3, 4, 4), [2, 2])),
    ("im2col", (LINE, [2, 2], [2, 3], [0, 1], [1, 2])),
    ("col2im", (real(8, 12), [5, 7], [2, 2], [2, 1], [1, 1], [2, 2])),
    ("upsample_nearest2d.vec", *((IMAGE, None, [by, by]) for by in (2.0, 1.7, 0.4, 2.05, 1.05))),
    (
        "upsample_bilinear2d.vec upsample_bicubic2d.vec",
        *((IMAGE, None, aligns, [2.0, 0.6]) for aligns in (False, True)),
        (IMAGE, [1, 13], True, None),
    ),
    ("matmul", (SIGNED, whole(9, 9, 4)), (real(9), real(2, 9, 5)), (HEADS, real(3, 16, 5))),
    ("matmul", (real(3, 0), real(0, 2)), (EMPTY, real(3, 2))),
    ("linear", (HEADS, real(16)), (real(16), real(5, 16), real(5))),
    ("addmm", (real(29), X, real(COLUMNS, 29), 0.5, 2), (EDGES, X, real(COLUMNS, 9), 0)),
    (
        "einsum",
        ("...qd, ...kd -> ...qk", [HEADS, real(3, 5, 16)]),
        ("ij,jk", [X, real(COLUMNS, 5)]),
        ("ii", [real(5, 5)]),
        ("iji->ji", [real(5, 3, 5)]),
        ("bn,anm,bm->ba", [real(2, 5), real(3, 5, 6), real(2, 6)]),
        ("bn,anm,bm->ba", [real(2, 5), real(3, 5, 6), real(2, 6)], [1, 2, 0, 1]),
        ("i,j->ji", [real(5), real(6)]),
        ("ij,ij->i", [real(5, 1), real(5, 6)]),
        ("b...,b->", [LINE, real(3)]),
        ("Ba,c", [real(2, 3), real(4)]),
    ),
    ("conv2d", (real(4, 9, 9), real(6, 2, 3, 2), real(6), [2, 1], [0, 3], [1, 2], 2)),
    ("conv2d.padding", (IMAGE, real(4, 4, 3, 3), None, [1], "same", [2, 3]), (IMAGE, IMAGE)),
    (
        "conv_transpose2d.input",
        (IMAGE, real(4, 3, 3, 4), real(6), [2, 3], [1, 2], [1, 2], 2),
        (real(4, 5, 5), real(4, 2, 3, 3), None, [1], [0], [1], 1, [2]),
    ),
    ("lstm.input", (STEPS, [HIDDEN, HIDDEN], recurrent(4)[:2], False, *LAYER_FLAGS[1:])),
    (
        "lstm.input",
        (
            real(5, 3, 19),
            [real(2, 3, 19)] * 2,
            [real(76, 19)] * 4,
            False,
            2,
            0.3,
            True,
            False,
            False,
        ),
    ),
    ("gru_cell", (real(3, 21), CELL, *recurrent(3)[:2])),
    (
        "scaled_dot_product_attention",
        (HEADS, HEADS, HEADS, torch.ones(19, 19).tril(-1).bool(), 0.0, False, 0.5),
        (real(2, 6, 11, 16), HEADS, HEADS, None, 0.2, True, None, True),
    ),
    ("mse_loss l1_loss huber_loss smooth_l1_loss", (X, X, 0), (X, X, 2)),
    ("huber_loss smooth_l1_loss", (X, X, 1, 2.5)),
    ("smooth_l1_loss", (X, X, 1, 0.0)),
    ("kl_div", (X, X, 2, True), (real(2), torch.tensor([0.0, 1.0]))),
    ("binary_cross_entropy", (Numbers((9,), 0, 2, is_whole=True), fixed(9), fixed(9), 0)),
    ("binary_cross_entropy_with_logits", (TIED, fixed(7, 9), fixed(7, 9), fixed(9), 2)),
    (
        "cross_entropy_loss nll_loss_nd",
        *((X, whole(5, ROWS), fixed(COLUMNS), way, 2) for way in range(3)),
        (X, NO_LABELS),
        (X, NO_LABELS, fixed(COLUMNS)),
        (real(9), whole(9)),
        (TIED, Numbers((7,), 0, 9, "uint8", has_gradient=False)),
    ),
    (
        "cross_entropy_loss",
        *((IMAGE, whole(4, 3, 11, 13), None, way, 2, 0.2) for way in range(3)),
        *((IMAGE, fixed(*IMAGE.shape), fixed(4), way, -100, 0.2) for way in range(3)),
        (X, NO_LABELS, None, 1, -100, 0.2),
    ),
    ("adaptive_max_pool3d", (VOLUME, [3, 2, 2])),
]

CASES = [
    (name if "." in name else f"{name}.default", arguments)
    for names, *variants in _TABLE + _CORNERS
    for name in names.split()
    for arguments in variants
]
