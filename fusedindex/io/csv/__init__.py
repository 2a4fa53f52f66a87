"""Delimited text: `parser` splits it, `dialect` and `header` infer its layout, `reader` scans."""
