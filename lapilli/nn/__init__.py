"""Modules and layers, with PyTorch's constructor arguments, parameter names and shapes."""

from lapilli.nn.containers import ModuleList, Sequential
from lapilli.nn.convolution import AvgPool2d, Conv1d, Conv2d, MaxPool2d
from lapilli.nn.layers import GELU, Dropout, Embedding, Linear, ReLU, SiLU
from lapilli.nn.module import Module
from lapilli.nn.norms import BatchNorm2d, GroupNorm, InstanceNorm2d, LayerNorm, RMSNorm

__all__ = [
    "GELU",
    "AvgPool2d",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "Dropout",
    "Embedding",
    "GroupNorm",
    "InstanceNorm2d",
    "LayerNorm",
    "Linear",
    "MaxPool2d",
    "Module",
    "ModuleList",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
]
