"""Rows of Parquet, JSON Lines and tar files, a block at a time. It needs the ``files`` extra."""
