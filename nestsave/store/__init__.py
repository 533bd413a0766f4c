"""Bytes: the header, the index, the HDF5 layout, codecs, parallel reads and writes, and commits."""
