"""Lossless channel pruning: removes channels that are constant or have only zero weights.

Training leaves such dead channels, and tflite-micro allocates 8 persistent bytes for each in every
convolution. Only tensors between convolutions are pruned; every other tensor is unchanged.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.formats.tflite.format_data import copy_without_encoding
from workbench.graph import Network, Op, Quantization, Tensor
from workbench.graph.editor import GraphEditor
from workbench.memory.buffers import align_size
from workbench.transforms.shrink.ranges import (
    ChannelRangeAnalysis,
    Int8Convolution,
    is_spatial_pad,
    match_int8_convolution,
)

_CHANNEL_ALIGNMENT = 4  # vector kernels prefer it, and per-channel data is aligned to 16 bytes
_NAME_SUFFIX = "/pruned"  # so that a tensor with an unchanged name has unchanged contents


class PruningResult(NamedTuple):
    network: Network  # every op and tensor of the source has the same index here
    channels: dict[Tensor, np.ndarray]  # remaining channel indices, by pruned source tensor


def prune_channels(network: Network) -> PruningResult:
    """Return a copy of `network` without dead channels, or `network` itself if it has none."""
    editor = GraphEditor(network)
    pruner = _ChannelPruner(editor)
    # In reverse, as a pruned filter may have held an earlier channel's only nonzero weights.
    for op in reversed(editor.graph.ops):
        pruner.prune_output(op)
    if not pruner.channels:
        return PruningResult(network, {})
    channels = {network.main.tensors[t.index]: indices for t, indices in pruner.channels.items()}
    return PruningResult(editor.finalize(keep_dead_tensors=True), channels)


class _ChannelPruner:
    def __init__(self, editor: GraphEditor) -> None:
        self.channels: dict[Tensor, np.ndarray] = {}
        self._editor, self._ranges = editor, ChannelRangeAnalysis(editor.graph)

    def prune_output(self, producer: Op) -> None:
        """Prune the output of a dense convolution, up to the dense convolutions that consume it."""
        convolution = self._match_editable_convolution(producer)
        is_dense = convolution and not convolution.is_depthwise
        uses = self._trace_channel_uses(producer) if is_dense else None
        if uses is None:
            return
        channelwise_ops, consumer_convs = uses
        channel_indices = self._select_live_channels(consumer_convs)
        if channel_indices.size == producer.outputs[0].shape[3]:
            return
        biases = [self._fold_bias(consumer, channel_indices) for consumer in consumer_convs]
        if any((bias != bias.astype(np.int32)).any() for bias in biases):
            return
        for consumer, bias in zip(consumer_convs, biases, strict=True):
            self._replace_constant(consumer.op, 1, consumer.weights[..., channel_indices])
            self._replace_constant(consumer.op, 2, bias.astype(np.int32))
        for op in (producer, *channelwise_ops):
            self._slice_output_channels(op, channel_indices)

    def _match_editable_convolution(self, op: Op) -> Int8Convolution | None:
        """Match only a convolution with unshared weights, as shared ones would need a copy."""
        convolution = match_int8_convolution(op)
        if convolution and len(self._editor.get_consumers(op.operands[1])) == 1:
            return convolution
        return None

    def _trace_channel_uses(self, producer: Op) -> tuple[list[Op], list[Int8Convolution]] | None:
        """Return the channelwise ops after `producer`, and the dense convolutions that end them.

        The result is None if the channels have any other use.
        """
        channelwise_ops, consumer_convs = [], []
        worklist = [producer.outputs[0]]
        for tensor in worklist:
            consumers = self._editor.get_consumers(tensor)
            if self._editor.is_exported(tensor) or tensor.is_variable or not consumers:
                return None
            for op in consumers:
                convolution = self._match_editable_convolution(op)
                if not (convolution or is_spatial_pad(op)):
                    return None
                if convolution and not convolution.is_depthwise:
                    consumer_convs.append(convolution)
                else:
                    channelwise_ops.append(op)
                    worklist.append(op.outputs[0])
        return channelwise_ops, consumer_convs

    def _select_live_channels(self, consumer_convs: list[Int8Convolution]) -> np.ndarray:
        is_live = np.any(
            [
                np.not_equal(*self._ranges.get_input_bounds(conv))
                & conv.weights.any(axis=(0, 1, 2))
                for conv in consumer_convs
            ],
            axis=0,
        )
        channel_count = align_size(max(int(is_live.sum()), 1), _CHANNEL_ALIGNMENT)
        return np.sort(np.argsort(~is_live, kind="stable")[:channel_count])

    def _fold_bias(self, consumer: Int8Convolution, channel_indices: np.ndarray) -> np.ndarray:
        """Return the int64 bias of `consumer` plus the contribution of the pruned channels."""
        constants = self._ranges.get_input_bounds(consumer).low.copy()
        constants[channel_indices] = 0
        return consumer.bias + consumer.weights.sum((1, 2), np.int64) @ constants

    def _slice_output_channels(self, op: Op, channel_indices: np.ndarray) -> None:
        axes = {"CONV_2D": (0, 0), "DEPTHWISE_CONV_2D": (3, 0), "PAD": ()}[op.type]
        for position, axis in enumerate(axes, 1):
            constant = op.operands[position]
            assert constant.data is not None
            qparams = constant.quantization
            if qparams and qparams.per_channel:
                scales = qparams.scales[channel_indices]
                qparams = Quantization(scales, qparams.zero_points[channel_indices], axis)
            data = constant.data.take(channel_indices, axis)
            self._replace_constant(op, position, data).quantization = qparams
        output = op.outputs[0]
        output.name += _NAME_SUFFIX
        output.shape = (*output.shape[:3], channel_indices.size)
        output.signature = output.signature and (*output.signature[:3], channel_indices.size)
        self.channels[output] = channel_indices

    def _replace_constant(self, op: Op, position: int, data: np.ndarray) -> Tensor:
        """Give `op` a new constant input, so that other consumers of the old one are unaffected."""
        old = op.operands[position]
        new = replace(copy_without_encoding(old), shape=data.shape, data=data, signature=None)
        new.name = old.name.removesuffix(_NAME_SUFFIX) + _NAME_SUFFIX
        self._editor.set_op_input(op, position, new)
        return new
