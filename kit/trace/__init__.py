"""The trace format: writer, reader, import and export. `layout` and `writer` also run inside the ranks."""
