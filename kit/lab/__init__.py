"""The bundled notebooks: the names that they import, and how `ranktrace lab` opens them and `demo` runs them."""
