"""Reads MindSpore's MindRecord files, with neither MindSpore nor torch."""

from torchfedshard.data._mindrecord._dataset import MindRecordDataset

__all__ = ["MindRecordDataset"]
