"""The ATen operators that a graph may call.

Each one's result, and its result's shape, follow from its arguments and the step's seed. None
reads uninitialised memory, touches a file or takes its shape from the values in a tensor. A bare
name means the `default` overload. `rewrites.py` spells many other operators in terms of these.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(name if "." in name else f"{name}.default" for name in text.split())


VIEWS = _names("""
    alias chunk detach diagonal expand expand_as flatten.using_ints mT movedim.int narrow numpy_T
    permute reshape reshape_as select.int slice.Tensor split.Tensor split_with_sizes squeeze
    squeeze.dim squeeze.dims swapaxes t transpose.int unbind.int unflatten.int unfold unsqueeze view
    view_as
""")
COPIES = _names("""
    _to_copy cat clone col2im concat constant_pad_nd contiguous copy_ fill_.Scalar fill_.Tensor flip
    gather im2col index.Tensor index_select lift_fresh_copy masked_fill.Scalar masked_fill.Tensor
    masked_fill_.Scalar pad pixel_shuffle repeat roll stack to.device to.dtype to.dtype_layout tril
    triu type_as upsample_bicubic2d.vec upsample_bilinear2d.vec upsample_linear1d.vec
    upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec upsample_trilinear3d.vec
    where.Scalar where.ScalarOther where.ScalarSelf where.self zero_
""")
SCATTERS = _names("index_add index_put scatter.src scatter.value scatter_add scatter_reduce.two")
SORTS = _names("sort sort.stable topk")
CONSTRUCTORS = _names("""
    arange arange.start arange.start_step eye full full_like linspace new_full new_ones new_zeros
    ones ones_like scalar_tensor zeros zeros_like
""")
ARITHMETIC = _names("""
    abs add.Tensor add_.Tensor ceil clamp clamp_max clamp_min cos div.Tensor div.Tensor_mode
    div_.Tensor erf exp expm1 floor floor_divide lerp.Scalar lerp_.Scalar log log1p maximum minimum
    mul.Tensor mul_.Tensor nan_to_num neg pow.Scalar pow.Tensor_Scalar reciprocal remainder.Scalar
    round rsqrt rsub.Scalar sign sin sqrt square sub.Tensor sub_.Tensor trunc xlogy.Tensor
""")
LOGIC = _names("""
    __and__.Tensor __or__.Tensor bitwise_and.Tensor bitwise_not bitwise_or.Tensor bitwise_xor.Tensor
    eq.Scalar eq.Tensor ge.Scalar ge.Tensor gt.Scalar gt.Tensor isnan le.Scalar le.Tensor
    logical_and logical_not logical_or lt.Scalar lt.Tensor ne.Scalar ne.Tensor
""")
REDUCTIONS = _names("""
    all all.dim amax amin any any.dim argmax argmin cumprod cumsum linalg_vector_norm logsumexp max
    max.dim mean mean.dim min min.dim prod prod.dim_int std.correction std.dim sum sum.dim_IntList
    var.correction var.dim
""")
ACTIVATIONS = _names("""
    celu elu elu_ gelu glu hardsigmoid hardsigmoid_ hardswish hardswish_ hardtanh hardtanh_
    leaky_relu leaky_relu_ log_sigmoid log_softmax.int mish mish_ prelu relu relu6 relu6_ relu_ selu
    selu_ sigmoid sigmoid_ silu silu_ softmax.int softplus tanh tanh_
""")
RANDOM = _names("""
    alpha_dropout bernoulli bernoulli_.float dropout dropout_ exponential_ feature_dropout
    feature_dropout_ normal_ rand rand_like randint randint.low randn randn_like randperm uniform_
""")
NORMS = _names("batch_norm group_norm instance_norm layer_norm rms_norm")
WINDOW_POOLS = _names("avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d")
ADAPTIVE_POOLS = _names("""
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d
""")
PRODUCTS = _names("addmm baddbmm bmm dot linear matmul mm mv")
CONVOLUTIONS = _names("conv1d conv1d.padding conv2d conv2d.padding conv3d conv3d.padding")
TRANSPOSED_CONVOLUTIONS = _names("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
RECURRENT = _names("gru.input lstm.input rnn_relu.input rnn_tanh.input")
CELLS = _names("gru_cell lstm_cell")
OTHER_LAYERS = _names("einsum embedding scaled_dot_product_attention")
LOSSES = _names("""
    binary_cross_entropy binary_cross_entropy_with_logits broadcast_tensors cross_entropy_loss
    huber_loss kl_div l1_loss mse_loss nll_loss_nd smooth_l1_loss
""")

OPERATORS = frozenset().union(
    *(VIEWS, COPIES, CONSTRUCTORS, ARITHMETIC, LOGIC, REDUCTIONS, ACTIVATIONS, RANDOM, NORMS),
    *(WINDOW_POOLS, ADAPTIVE_POOLS, PRODUCTS, CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS),
    *(SCATTERS, SORTS, RECURRENT, CELLS, OTHER_LAYERS, LOSSES),
)
WITHOUT_GRADIENT = (
    LOGIC
    | CONSTRUCTORS
    | _names("""
        all all.dim any any.dim argmax argmin detach floor_divide rand rand_like randint randint.low
        randn randn_like randperm where.Scalar
    """)
)
"""The backward pass stops at these."""
